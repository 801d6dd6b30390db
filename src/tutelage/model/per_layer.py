"""Per-layer embeddings, as in Gemma 4: each layer ends by adding a gated embedding of the token."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import Activation, ModelConfig
from tutelage.model.norm import OutputNorm
from tutelage.model.projection import Dense, Projection


class PerLayerEmbedding(nn.Module):
    """Each vector is the sum of a table's row and a projection of the token's ordinary embedding, over sqrt(2)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.widths = [config.per_layer_width] * len(config.layers)
        self.table: Projection = Dense.empty(config.vocab_size, sum(self.widths))
        self.projection: Projection = Dense.empty(sum(self.widths), config.width)
        self.norm = OutputNorm(config.per_layer_width, config.norm, config.norm_eps)

    def forward(self, tokens: Tensor, x: Tensor) -> Sequence[Tensor]:
        made = self.projection(x.to(self.norm.dtype)) * self.projection.inputs**-0.5
        made = self.norm(made.unflatten(-1, (-1, self.widths[0]))).flatten(-2)
        return ((made + self.table.lookup(tokens) * math.sqrt(self.widths[0])) * math.sqrt(0.5)).split(self.widths, -1)


class PerLayerInput(nn.Module):
    def __init__(self, activation: Activation, model: ModelConfig) -> None:
        super().__init__()
        self.activation = activation
        self.gate: Projection = Dense.empty(model.per_layer_width, model.width)
        self.out: Projection = Dense.empty(model.width, model.per_layer_width)
        self.norm = OutputNorm(model.width, model.norm, model.norm_eps)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        dtype = self.norm.dtype
        return self.norm(self.out(kernels.activate(self.gate(x.to(dtype)), self.activation, embedding.to(dtype))))
