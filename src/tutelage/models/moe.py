"""Mixture of experts (DeepSeek-V3, 2024, section 2.1.2). No token is dropped, so none depends on its batch."""

import torch
from torch import Tensor, nn

from tutelage import ops
from tutelage.backends import kernels
from tutelage.config import ModelConfig, MoEConfig
from tutelage.models.mlp import MLP

BALANCE_RATE = 4  # the bias moves by this times the learning rate; the paper's fixed 0.001 lags in a short run


class Router(nn.Module):
    """Chooses a token's experts by score plus bias, and weighs them by score alone.

    The bias has no gradient. Where it is trained, `correction` balances the experts with no auxiliary loss.
    """

    load: Tensor

    def __init__(self, config: MoEConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, hidden_size))
        if config.softmax:
            self.register_buffer("bias", torch.zeros(config.experts), persistent=False)
        else:
            self.bias = nn.Parameter(torch.zeros(config.experts))
        self.register_buffer("load", torch.zeros(config.experts), persistent=False)  # tokens routed in this step
        self.chosen: Tensor | None = None

    def forward(self, x: Tensor) -> ops.Routing:
        routing = kernels.route(x, self.weight, self.bias, self.config)
        self.chosen = routing.experts if self.training and self.bias.requires_grad and torch.is_grad_enabled() else None
        return routing

    def count(self, rows: Tensor) -> None:
        """Add the last call's tokens to the load. `rows` [T] says how many rows share each of them."""
        if self.chosen is not None:
            self.load.index_add_(0, self.chosen.flatten(), rows.repeat_interleave(self.config.active))

    def correction(self, lr: float) -> Tensor:
        """What to add to the bias after a step."""
        return BALANCE_RATE * lr * (self.load.mean() - self.load).sign()


class MoE(nn.Module):
    def __init__(self, config: MoEConfig, model: ModelConfig) -> None:
        super().__init__()
        self.activation, self.hidden_size = config.expert.activation, model.hidden_size
        self.router = Router(config, model.hidden_size)
        self.experts = nn.ModuleList(MLP(config.expert, model) for _ in range(config.experts))
        self.shared = MLP(config.shared, model) if config.shared else None

    def forward(self, x: Tensor) -> Tensor:
        routing = self.router(x)

        def experts(name: str, y: Tensor) -> Tensor:
            return kernels.grouped_linear(y, routing, [getattr(expert, name) for expert in self.experts])

        copies = kernels.permute(x, routing)
        hidden = kernels.activate(experts("gate", copies), self.activation, experts("up", copies))
        y = kernels.unpermute(experts("down", hidden), routing, self.hidden_size)
        return y + self.shared(x) if self.shared else y
