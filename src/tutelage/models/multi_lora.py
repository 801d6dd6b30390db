"""Several LoRA adapters on one base, in one batch: each row takes the update of its own (Punica; Chen et al., 2023)."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tutelage.backends import kernels
from tutelage.config import MLAConfig, ModelConfig, MoEConfig
from tutelage.models.linear import Linear
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP, LANES, round_up

Updates = dict[str, tuple[Tensor, Tensor]]  # a linear's name -> A [rank, inputs], and B [outputs, rank] already scaled


class MultiLoRA(Linear):
    """For inference. `ids` is shared by all of a model's layers, and the engine fills it before each step."""

    def __init__(
        self, base: Linear, updates: Sequence[tuple[Tensor, Tensor] | None], ids: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(base.outputs, base.inputs)
        self.base, self.bias, self.ids = base, None, ids
        rank = round_up(max(len(a) for a, _ in filter(None, updates)), LANES)
        self.a = torch.zeros(len(updates), round_up(base.inputs, GROUP), rank, dtype=dtype)
        self.b = torch.zeros(len(updates), rank, round_up(base.outputs, GROUP), dtype=dtype)
        for index, update in enumerate(updates):
            if update:
                a, b = update
                self.a[index, : base.inputs, : len(a)], self.b[index, : len(a), : base.outputs] = a.T, b.T

    def forward(self, x: Tensor) -> Tensor:
        return kernels.multi_lora(x, self.base(x), self.a, self.b, self.ids)

    def dense(self) -> Tensor:
        raise NotImplementedError("each adapter has a matrix of its own")


def takes_adapters(config: ModelConfig) -> bool:
    """MLA and experts read their linears' weights, instead of calling them."""
    return not any(isinstance(layer.mixer, MLAConfig) or isinstance(layer.mlp, MoEConfig) for layer in config.layers)


def add_adapters(model: Transformer, adapters: Sequence[Updates], *, exact: bool) -> Tensor:
    """Returns the int32 buffer for each row's adapter in a step, in which -1 is none."""
    dtype = torch.float32 if exact else torch.float16
    ids = torch.full((model.backend.step_tokens,), -1, dtype=torch.int32)
    for name in {name for updates in adapters for name in updates}:
        base = cast(Linear, model.get_submodule(name))
        model.set_submodule(name, MultiLoRA(base, [updates.get(name) for updates in adapters], ids, dtype))
    return ids
