"""The MLP that a layer applies to each token."""

from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.config import MLPConfig, ModelConfig
from tutelage.models.linear import DenseLinear, Linear


class MLP(nn.Module):
    """down(f(up x)), or with a gate (Shazeer, 2020) down(f(gate x) * up x)."""

    def __init__(self, config: MLPConfig, model: ModelConfig) -> None:
        super().__init__()
        self.activation, sizes = config.activation, (config.intermediate_size, model.hidden_size)
        self.gate: Linear | None = DenseLinear.empty(*sizes, config.bias) if config.gated else None
        self.up: Linear = DenseLinear.empty(*sizes, config.bias)
        self.down: Linear = DenseLinear.empty(model.hidden_size, config.intermediate_size, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(kernels.activate(self.up(x), self.activation, None))
        gate, up = self.gate.forward_grouped(x, self.up)
        return self.down(kernels.activate(gate, self.activation, up))
