"""A model that gives an answer a score."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tutelage.backends import choose_device
from tutelage.batch import Example
from tutelage.data.examples import scored_tokens
from tutelage.data.rows import Row
from tutelage.distributed.placement import Placement
from tutelage.errors import ContextOverflow
from tutelage.formats.hf_model import check_head, load_family, load_model, raw_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, Source, locate
from tutelage.formats.peft import read_updates
from tutelage.models.linear import Convert, Linear
from tutelage.models.lora import LoRA
from tutelage.models.packed import target_scores
from tutelage.models.transformer import Transformer
from tutelage.options import Device
from tutelage.text.messages import Message, parse_messages
from tutelage.train.trainer import measure


class RewardModel:
    """Scores are in log-odds: an answer that is 1 ahead is preferred e times as often. An average one scores 0."""

    def __init__(self, source: Source, base: Transformer | None = None, mapped: bool = False) -> None:
        """To save memory, it shares each matrix of `base` that equals its own once its LoRA adapter is added."""
        check_head(source, scalar=True)
        config = raw_config(source)
        self.name, self.encoder, self.shift = source.short_name, load_encoder(source), config.get("reward_shift", 0.0)
        sharing = _sharing(base, source) if base else None
        self.model = load_model(source, sharing, mapped=mapped).requires_grad_(False)
        self.placement = Placement(self.model)  # an RL run replaces it with its own

    @classmethod
    def load(cls, name: Model, device: Device = "auto") -> "RewardModel":
        scorer = cls(locate(name))
        scorer.model.to(choose_device(device)).compute_in(torch.float32)
        return scorer

    def score(self, prompt: str | list[Message], answer: str) -> float:
        """The prompt is a user's turn, a conversation, or "" for a text that stands alone."""
        return self.score_many([(prompt, answer)])[0]

    def score_many(self, pairs: Sequence[tuple[str | list[Message], str]]) -> list[float]:
        """The scores of many (prompt, answer) pairs, computed together."""
        texts = []
        for prompt, answer in pairs:
            asked = [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else prompt
            messages = parse_messages([*asked, {"role": "assistant", "content": answer}])
            texts.append(scored_tokens(self.encoder, Row("", messages, None, None, {}), answer))
        return self.score_tokens(texts)

    def score_tokens(self, texts: Sequence[list[int]]) -> list[float]:
        limit = self.model.config.max_seq_len
        if (longest := max(map(len, texts), default=0)) > limit:
            raise ContextOverflow(f"{self.name} reads {limit:,} tokens, but a prompt and its answer take {longest:,}.")
        scores = measure(self.placement, [Example.at_end(tokens) for tokens in texts], target_scores)
        return [score - self.shift for [score] in scores]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.allclose(a.float(), b.float(), 1e-6, 1e-6)


def _sharing(base: Transformer, source: Source) -> Convert:
    modules, updates = dict(base.named_modules()), read_updates(source.folder / "adapter", base, load_family(source))

    @torch.no_grad()
    def convert(name: str, stored: Linear) -> Linear:
        shared = modules.get(name)
        if not isinstance(shared, Linear) or (shared.outputs, shared.inputs) != (stored.outputs, stored.inputs):
            return stored
        if name in updates:
            shared = LoRA(shared, 1, torch.Generator())
            shared.a.data, shared.b.data = updates[name]
        return shared if _same(shared.dense(), stored.dense()) and _same(shared.bias, stored.bias) else stored

    return convert
