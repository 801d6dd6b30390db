"""The model being tuned: how it is made trainable, and how the result is saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tutelage.batch import ForwardOptions
from tutelage.distributed import world
from tutelage.distributed.placement import Placement
from tutelage.formats.draft_ngrams import Ngrams, save_ngrams
from tutelage.formats.hf_model import load_model, raw_config, save_model
from tutelage.formats.hf_text import save_encoder
from tutelage.formats.hub import Source
from tutelage.formats.peft import save_adapter
from tutelage.hardware import DTYPES, return_free_memory
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.lora import add_lora
from tutelage.models.mlp import MLP
from tutelage.models.norm import Norm
from tutelage.models.quant.rounding import BITS, TRAINING_PEAK, layer_quantizer
from tutelage.models.transformer import Transformer
from tutelage.options import TrainOptions
from tutelage.text.chat import ChatEncoder
from tutelage.train.activation_checkpointing import SAVERS
from tutelage.train.memory import MemoryPlan


class Base(NamedTuple):
    model: Transformer  # the starting model, frozen, in the type that it was stored in
    markers: list[int]  # template tokens whose rows need training


@dataclass(frozen=True)
class TrainableModel:
    """`original` is the starting model's encoder, and `encoder` the tuned one's. `options` are resolved.

    With `scalar`, the tuned model is a reward model.
    """

    source: Source
    original: ChatEncoder
    encoder: ChatEncoder
    options: TrainOptions
    scalar: bool = False
    plan: MemoryPlan | None = None
    temperature: float = 0.0  # the tuned model's default for sampling
    structured_outputs: dict[str, Any] | None = None  # all that the tuned model may answer, when it is served
    ngrams: Ngrams = field(default_factory=dict)  # of its answers, for speculative decoding

    @property
    def shards(self) -> bool:
        """Whether no rank may hold a whole model. Weights then stay in their files until each rank takes its part."""
        return self.options.zero == 3

    def base(self) -> Base:
        options = self.options
        model = load_model(
            self.source,
            layer_quantizer(BITS[options.quant], TRAINING_PEAK) if options.quant in BITS else None,
            mapped=self.shards,
        )
        markers = [] if self.scalar else self._prepare_markers(model)
        return Base(model.requires_grad_(False), markers)

    def trainable(self, base: Base | None = None, fixed: Sequence[str] = ()) -> Placement:
        """A model to train. A given `base` stays frozen, and under LoRA shares its weights."""
        if base:
            base = Base(self.copy_of(base.model, own=self.options.full), base.markers)
        model = self._assemble(base or self.base())
        for name in fixed:
            model.get_parameter(name).requires_grad_(False)
        placement = self.placed(model, self.options.dropout or 0.0)
        for module in model.layers.modules() if self.options.compile else []:
            if isinstance(module, Norm | MLP):  # attention is fused already, and its shapes change too much
                module.compile(dynamic=True)
        return placement

    def copy_of(self, model: Transformer, *, own: bool) -> Transformer:
        """A copy to place, with its `own` weights or shared ones. Sharding copies the weights in any case."""
        if own or self.shards:
            return model.twin(lambda weight: nn.Parameter(weight.data if self.shards else weight.data.clone(), False))
        return model.twin()

    def placed(self, model: Transformer, dropout: float = 0.0) -> Placement:
        """Cast a model to the run's precision, move it to its device, and distribute it over the ranks."""

        def settle(part: nn.Module) -> None:
            model.compute_in(DTYPES[self.options.precision], part)
            for weight in part.parameters():
                if not weight.is_contiguous():
                    weight.data = weight.data.contiguous()
            part.to(self.options.device)

        tokens = self.plan.tokens if self.plan else None
        forward = ForwardOptions(dropout, SAVERS[self.plan.saver if self.plan else "none"])
        placement = Placement(model, tokens, forward)
        if world.size() > 1:
            from tutelage.distributed.parallelize import ParallelPlacement

            placement = ParallelPlacement(model, self._mesh, self.options.zero, settle, tokens, forward)
        else:
            settle(model)
        return_free_memory()
        return placement

    @cached_property
    def _mesh(self) -> Any:
        from tutelage.distributed.parallelize import make_mesh

        return make_mesh(self.options)

    def save(self, folder: Path, weights: dict[str, Tensor], **facts: Any) -> None:
        """Write a plain model folder, with `facts` in its config.

        The base is read again, so that its frozen weights are not saved as rounded to bf16.
        """
        if not world.is_main_process():
            return
        model, config = self._assemble(self.base()), raw_config(self.source) | facts
        for name, weight in weights.items():
            model.get_parameter(name).data = weight
        decoding = self.temperature, self.structured_outputs
        if not (self.options.full or self.source.layers or self.source.base):  # PEFT could load no such base
            save_adapter(folder / "adapter", model, self.source, facts)
            save_encoder(folder / "adapter", self.encoder, self.source, *decoding)  # for PEFT's vocabulary size
            save_ngrams(folder / "adapter", self.ngrams)
        stops = save_encoder(folder, self.encoder, self.source, *decoding)
        save_ngrams(folder, self.ngrams)
        save_model(folder, model, config | {"eos_token_id": stops if len(stops) > 1 else stops[0]})

    def _assemble(self, base: Base) -> Transformer:
        options, (model, markers) = self.options, base
        if self.scalar:
            model.make_scalar()
        if options.lora_rank:
            add_lora(model, options.lora_rank, options.seed, markers)
            return model
        return model.requires_grad_()

    @torch.no_grad()
    def _prepare_markers(self, model: Transformer) -> list[int]:
        """Initialise the embeddings of template markers that are new to the model. Returns those to train."""
        if self.encoder.template is None:
            return []
        markers = self.encoder.markers
        if self.original.template is None:
            fresh = markers
        else:  # some base models come with a template, and with rows of zeros for its markers
            sizes = [matrix.dense().norm(dim=1) for matrix in (model.embedding, model.head)]
            fresh = [token for token in markers if any(size[token] < 0.01 * size.mean() for size in sizes)]
        if fresh:
            line_break = self.encoder.tokenizer.encode("\n").ids[-1]
            model.map_vocabulary(lambda matrix: _with_fresh_rows(matrix, fresh, line_break))
        return fresh if self.encoder.has_turn_end_token else markers


def _with_fresh_rows(matrix: Linear, tokens: list[int], like: int) -> Linear:
    """A marker starts halfway between the average token and a line break, which also divides text."""
    weight = matrix.dense()
    start = (weight.mean(0) + weight[like]) / 2
    weight = torch.cat([weight, start.expand(max(0, max(tokens) + 1 - len(weight)), -1)])
    weight[tokens] = start
    return DenseLinear(weight)
