"""The MLP that a layer applies to each token."""

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import FeedForwardConfig, ModelConfig
from tutelage.model.projection import Dense, Projection


class FeedForward(nn.Module):
    """down(f(up x)), or with a gate (Shazeer, 2020) down(f(gate x) * up x)."""

    def __init__(self, config: FeedForwardConfig, model: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate: Projection | None = Dense.empty(config.width, model.width, config.bias) if config.gated else None
        self.up: Projection = Dense.empty(config.width, model.width, config.bias)
        self.down: Projection = Dense.empty(model.width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(kernels.activate(self.up(x), self.activation, None))
        gate, up = self.gate.beside(x, self.up)
        return self.down(kernels.activate(gate, self.activation, up))
