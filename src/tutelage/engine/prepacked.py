"""Frozen fp32 weights, in the layout that their backend decodes fastest."""

from collections.abc import Callable

from torch import Tensor

from tutelage.models.linear import Linear, named_linears
from tutelage.models.mla import MLA
from tutelage.models.transformer import Transformer


class Prepacked(Linear):
    weight: Tensor

    def __init__(self, source: Linear, weight: Tensor, function: Callable[..., Tensor]) -> None:
        super().__init__(source.outputs, source.inputs)
        self._linear = function
        self.register_buffer("weight", weight)
        self.register_buffer("bias", None if source.bias is None else source.bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        if not len(x):  # an expert that no token chose
            return x.new_empty(0, self.outputs)
        return self._linear(x.float(), self.weight, self.bias)

    def dense(self) -> Tensor:
        return self.weight.to_dense()


def prepack(model: Transformer) -> None:
    """Prepack the layers' matrices, except MLA's up-projection, which decoding reads as a plain tensor."""
    read = {id(module.kv_up) for module in model.layers.modules() if isinstance(module, MLA)}
    for name, linear in named_linears(model.layers):
        if model.backend.prepack and id(linear) not in read:
            model.layers.set_submodule(name, Prepacked(linear, *model.backend.prepack(linear.dense().detach())))
