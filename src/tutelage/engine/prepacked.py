"""Exact matrices in oneDNN's own layout. It would otherwise rearrange each one for every step's few rows."""

import torch
from torch import Tensor, nn

from tutelage.kernels.reference import WIDE
from tutelage.model.latent import LatentAttention
from tutelage.model.projection import Projection, projections

ROWS = 16  # that the layout is chosen for


class Prepacked(Projection):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, source: Projection) -> None:
        super().__init__(source.outputs, source.inputs)
        self.register_buffer("weight", torch.ops.mkldnn._reorder_linear_weight(source.dense().detach(), ROWS))
        self.register_buffer("bias", None if source.offset is None else source.offset.detach())

    def forward(self, x: Tensor) -> Tensor:
        if not len(x):  # an expert that no token chose
            return x.new_empty(0, self.outputs)
        return torch.ops.mkldnn._linear_pointwise(x.float(), self.weight, self.bias, "none", [], "")

    def dense(self) -> Tensor:
        return self.weight.to_dense()

    @property
    def offset(self) -> Tensor | None:
        return self.bias


def prepack(layers: nn.Module) -> None:
    """For frozen fp32 layers on a CPU. A matrix that is read rather than applied stays as it is."""
    read = {id(module.kv_up) for module in layers.modules() if isinstance(module, LatentAttention)}
    for name, projection in projections(layers) if WIDE else ():
        if id(projection) not in read:
            layers.set_submodule(name, Prepacked(projection))
