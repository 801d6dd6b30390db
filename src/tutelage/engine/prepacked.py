"""Frozen weights that are not quantized, in the layout that the CPU's kernels decode fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.backends import BACKENDS, kernels
from tutelage.models.linear import Linear, named_linears, swap
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP, LANES, ExactWeight, dequantize


class Prepacked(Linear):
    layout = "exact"
    values: Tensor

    def __init__(self, source: Linear, dtype: torch.dtype) -> None:
        super().__init__(source.outputs, source.inputs)
        matrix = F.pad(source.dense().detach().to(dtype), (0, -self.inputs % GROUP, 0, -self.outputs % LANES))
        blocks = matrix.unflatten(0, (-1, LANES)).mT
        self.register_buffer("values", BACKENDS["cpu"].empty_weight(blocks.shape, dtype, blocks.device))
        self.register_buffer("bias", None if source.bias is None else source.bias.detach())
        self.values.copy_(blocks)

    @property
    def packed(self) -> ExactWeight:
        return ExactWeight(self.values, self.outputs, self.inputs)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.packed, self.bias)

    def dense(self) -> Tensor:
        return dequantize(self.packed)


def prepack(model: Transformer) -> None:
    """Where the model's device has kernels for that layout. Embeddings stay as they are, to be read by row."""
    if not model.backend.prepacks:
        return
    dtype = _narrowest([linear for _, linear in named_linears(model.layers)])
    swap(model.layers, lambda linear: Prepacked(linear, dtype))
    model.unembedding = Prepacked(model.head, _narrowest([model.head]))
    if model.per_layer:
        model.per_layer.projection = Prepacked(model.per_layer.projection, dtype=torch.float32)


def _narrowest(linears: list[Linear]) -> torch.dtype:
    """Decoding is bound by reading weights, so bfloat16 is twice as fast. It is taken only if it loses nothing."""
    matrices = (linear.dense() for linear in linears)
    return torch.bfloat16 if all(own.equal(own.bfloat16().to(own.dtype)) for own in matrices) else torch.float32
