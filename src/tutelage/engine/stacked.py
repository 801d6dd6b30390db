"""Joins matrices that read the same input, since one large matmul decodes faster on a GPU than several small ones."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from tutelage.models.attention import Attention
from tutelage.models.gated_deltanet import GatedDeltaNet
from tutelage.models.linear import Linear
from tutelage.models.mlp import MLP
from tutelage.models.transformer import Transformer
from tutelage.packing import LANES

# The linears that each module applies together, the one that it asks first.
GROUPS = {Attention: ("q", "k", "v"), MLP: ("gate", "up"), GatedDeltaNet: ("qkv", "gate", "write", "fade")}


class Stacked(Linear):
    """The first of some linears that read the same input. It computes them all in one matmul."""

    def __init__(self, group: Sequence[Linear]) -> None:
        """The group's tensors become views of the stacked ones, so no weight is held twice."""
        super().__init__(group[0].outputs, group[0].inputs)
        self.first, self.whole, self.bias = group[0], deepcopy(group[0]), group[0].bias
        self._sizes = [linear.outputs for linear in group]
        self.whole.outputs = sum(self._sizes)
        for name in self.whole.state_dict():
            parts = [getattr(linear, name) for linear in group]
            getattr(self.whole, name).data = stacked = torch.cat(parts)
            for part, view in zip(parts, stacked.split(list(map(len, parts))), strict=True):
                part.data = view

    def forward(self, x: Tensor) -> Tensor:
        return self.first(x)

    def forward_grouped(self, x: Tensor, *others: Linear) -> Sequence[Tensor]:
        return self.whole(x).split(self._sizes, -1)

    def dense(self) -> Tensor:
        return self.first.dense()


def stack(model: Transformer) -> None:
    """Stack each group whose matrices are stored alike, and in whole blocks."""
    for module in (part for layer in model.layers.values() for part in (layer.mixer, layer.mlp)):
        names = GROUPS.get(type(module), ())
        group = [linear for name in names if (linear := getattr(module, name))]
        layouts = {tuple((name, x.shape[1:]) for name, x in linear.state_dict().items()) for linear in group}
        if len(group) > 1 and len(layouts) == 1 and all(linear.outputs % LANES == 0 for linear in group):
            setattr(module, names[0], Stacked(group))
