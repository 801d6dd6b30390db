"""Per-layer embeddings, as in Gemma 4: each layer ends by adding a gated embedding of the token."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import Activation, ModelConfig
from tutelage.models.linear import DenseLinear, Linear
from tutelage.models.norm import OutputNorm


class PerLayerEmbedding(nn.Module):
    """Each vector is the sum of a table's row and a projection of the token's ordinary embedding, over sqrt(2)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.widths = [config.per_layer_size] * len(config.layers)
        self.table: Linear = DenseLinear.empty(config.vocab_size, sum(self.widths))
        self.projection: Linear = DenseLinear.empty(sum(self.widths), config.hidden_size)
        self.norm = OutputNorm(config.per_layer_size, config.norm, config.norm_eps)

    def forward(self, tokens: Tensor, x: Tensor) -> Sequence[Tensor]:
        made = self.projection(x.to(self.norm.dtype)) * self.projection.inputs**-0.5
        made = self.norm(made.unflatten(-1, (-1, self.widths[0]))).flatten(-2)
        return ((made + self.table.lookup(tokens) * math.sqrt(self.widths[0])) * math.sqrt(0.5)).split(self.widths, -1)


class PerLayerInput(nn.Module):
    def __init__(self, activation: Activation, model: ModelConfig) -> None:
        super().__init__()
        self.activation = activation
        self.gate: Linear = DenseLinear.empty(model.per_layer_size, model.hidden_size)
        self.out: Linear = DenseLinear.empty(model.hidden_size, model.per_layer_size)
        self.norm = OutputNorm(model.hidden_size, model.norm, model.norm_eps)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        dtype = self.norm.dtype
        return self.norm(self.out(kernels.activate(self.gate(x.to(dtype)), self.activation, embedding.to(dtype))))
