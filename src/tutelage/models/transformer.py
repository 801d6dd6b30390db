"""A decoder-only Transformer (Vaswani et al., 2017).

Tokens are flat, with no batch axis and no padding. The caller passes in `attend`, which decides what each token
attends to: packed rows in training, and a paged KV cache in the engine.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tutelage.backends import BACKENDS, Backend, kernels
from tutelage.backends.attention import Attend
from tutelage.batch import PLAIN, ForwardOptions
from tutelage.config import (
    AttentionConfig,
    GatedDeltaNetConfig,
    LayerConfig,
    Mamba2Config,
    MLAConfig,
    MLPConfig,
    ModelConfig,
    RopeConfig,
    ShortConvConfig,
)
from tutelage.models.attention import Attention
from tutelage.models.gated_deltanet import GatedDeltaNet
from tutelage.models.linear import DenseLinear, Linear, LMHead, has_flat_columns
from tutelage.models.mamba2 import Mamba2
from tutelage.models.mla import MLA
from tutelage.models.mlp import MLP
from tutelage.models.moe import MoE, Router
from tutelage.models.norm import Cast, Norm, OutputNorm
from tutelage.models.per_layer import PerLayerEmbedding, PerLayerInput
from tutelage.models.rope import RotaryEmbedding
from tutelage.models.short_conv import ShortConv

_MIXERS: dict[type, Callable[..., nn.Module]] = {
    AttentionConfig: Attention,
    MLAConfig: MLA,
    GatedDeltaNetConfig: GatedDeltaNet,
    Mamba2Config: Mamba2,
    ShortConvConfig: ShortConv,
}


class Layer(nn.Module):
    scale: Tensor | None

    def __init__(self, index: int, config: LayerConfig, model: ModelConfig) -> None:
        super().__init__()
        mlp, norm = config.mlp, (model.hidden_size, model.norm, model.norm_eps)
        self.residual_scale = model.residual_scale
        self.mixer_norm = Norm(*norm) if model.input_norms else Cast()
        self.mixer = _MIXERS[type(config.mixer)](index, config.mixer, model)
        self.mlp_norm = Norm(*norm) if model.input_norms else Cast()
        self.mlp = MLP(mlp, model) if isinstance(mlp, MLPConfig) else MoE(mlp, model)
        self.mixer_out_norm, self.mlp_out_norm = (OutputNorm(*norm) if model.output_norms else None for _ in range(2))
        self.inlet = PerLayerInput(self.mlp.activation, model) if model.per_layer_size else None
        self.register_buffer("scale", torch.ones(1) if model.layer_scales else None)

    def forward(
        self, x: Tensor, sincos: dict[RopeConfig, Tensor], attend: Attend, embedding: Tensor | None, dropout: float
    ) -> Tensor:
        def output(y: Tensor, norm: Norm | None) -> Tensor:
            return _drop(_times(norm(y) if norm else y, self.residual_scale), dropout)

        x = x + output(self.mixer(self.mixer_norm(x), sincos, attend), self.mixer_out_norm)
        x = x + output(self.mlp(self.mlp_norm(x)), self.mlp_out_norm)
        if self.inlet:
            x = x + self.inlet(x, embedding)
        return x if self.scale is None else x * self.scale


class Transformer(nn.Module):
    """Matrices start uninitialized, for a checkpoint to fill. The residual stream is always fp32."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        size = config.hidden_size
        self.embedding: Linear = DenseLinear.empty(config.vocab_size, size)
        self.learned = DenseLinear.empty(config.max_seq_len, size) if config.positions == "learned" else None
        self.per_layer = PerLayerEmbedding(config) if config.per_layer_size else None
        self.ropes = config.ropes
        self.rotary_embeddings = nn.ModuleList(RotaryEmbedding(rope) for rope in self.ropes)
        self.layers = nn.ModuleDict({str(i): Layer(i, layer, config) for i, layer in enumerate(config.layers)})
        self.norm = Norm(config.hidden_size, config.norm, config.norm_eps)
        has_lm_head = not (config.tied or config.scalar)
        self.unembedding: Linear | None = DenseLinear.empty(config.vocab_size, size) if has_lm_head else None
        self.score = DenseLinear.empty(1, size) if config.scalar else None

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, options: ForwardOptions = PLAIN) -> Tensor:
        """tokens [T], positions [T] -> hidden [T, D]. Apply `logits` only to the rows that need them."""
        hidden = self.norm(self.residual(tokens, positions, attend, options))
        return _times(hidden, 1 if self.score else self.config.logit_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, D] -> [N, V]."""
        logits, cap = self.head(hidden), self.config.logit_cap
        return kernels.softcap(logits, cap) if cap else logits

    def lm_head(self, dtype: torch.dtype) -> LMHead:
        """The LM head as a plain matrix. Soft-capping is not shift-invariant, so a capped head is never centered."""
        cap = self.config.logit_cap
        return LMHead(self.head.dense().to(dtype) if cap else self.head.for_logits(dtype), cap)

    def residual(self, tokens: Tensor, positions: Tensor, attend: Attend, options: ForwardOptions = PLAIN) -> Tensor:
        """The last layer's output."""
        x, sincos, embeddings = self.embed(tokens, positions, options.hidden)
        x = _drop(x, options.dropout) if options.hidden is None else x
        for layer, embedding in zip(self.layers.values(), embeddings, strict=True):
            x = options.run_layer(layer, x, sincos, attend, embedding, options.dropout)
        return x

    def embed(
        self, tokens: Tensor, positions: Tensor, hidden: Tensor | None = None
    ) -> tuple[Tensor, dict[RopeConfig, Tensor], Sequence[Tensor | None]]:
        """The first layer's input, the sines and cosines for each RoPE, and the per-layer embeddings."""
        x = _times(self.embedding.lookup(tokens), self.config.embedding_scale) if hidden is None else hidden
        if self.learned:
            x = x + self.learned.lookup(positions)
        sincos = {rope: make(positions) for rope, make in zip(self.ropes, self.rotary_embeddings, strict=True)}
        return x, sincos, self.per_layer(tokens, x) if self.per_layer else [None] * len(self.layers)

    @property
    def head(self) -> Linear:
        """hidden [N, D] -> logits [N, V] before any cap, or scores [N, 1]."""
        return self.score or self.unembedding or self.embedding

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.device.type]

    @property
    def routers(self) -> list[Router]:
        return [layer.mlp.router for layer in self.layers.values() if isinstance(layer.mlp, MoE)]

    def compute_in(self, dtype: torch.dtype, part: nn.Module | None = None) -> None:
        """Run matmuls in `dtype`. Frozen matrices are stored in it; trained ones keep fp32 master weights."""
        vocabulary = self.config.vocab_size, self.config.hidden_size
        table = self.per_layer.table if self.per_layer else None  # huge, and never in a matmul: leave its type
        for module in (part or self).modules():
            if isinstance(module, Norm | Cast):
                module.dtype = dtype
            for parameter in module.parameters(recurse=False):
                if parameter.ndim > 1 and len(parameter) > 1:  # a scalar head stays exact
                    exact = parameter.requires_grad or isinstance(module, Router)
                    exact = exact or (parameter.shape == vocabulary and has_flat_columns(parameter))
                    wanted = torch.float32 if exact else dtype
                    if parameter.dtype != wanted and (exact or module is not table):
                        parameter.data = parameter.data.to(wanted)

    def twin(self, make: Callable[[nn.Parameter], nn.Parameter] = lambda same: same) -> Self:
        """A copy with its own modules but the same tensors, or the parameters that `make` gives for them."""
        buffers = {id(buffer): buffer for buffer in self.buffers()}
        return deepcopy(self, buffers | {id(weight): make(weight) for weight in self.parameters()})

    def make_scalar(self) -> None:
        """Replace the LM head with a reward head of zeros. An existing reward head is copied instead."""
        zeros = self.norm.weight.new_zeros(1, self.config.hidden_size)
        start = self.score.weight.detach().clone() if self.score else zeros
        self.unembedding, self.score, self.config = None, DenseLinear(start.float()), replace(self.config, scalar=True)

    def map_vocabulary(self, make: Callable[[Linear], Linear], *, per_layer: bool = True) -> None:
        """Replace the matrices that have a row for each token. The vocabulary may grow."""
        if self.per_layer and per_layer:
            self.per_layer.table = make(self.per_layer.table)
        self.embedding = make(self.embedding)
        if self.unembedding:
            self.unembedding = make(self.unembedding)
        self.config = replace(self.config, vocab_size=self.embedding.outputs)


def _drop(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
