"""A mixture of experts as in DeepSeek-V3 (2024). No token is ever dropped, so none depends on its neighbours."""

import torch
from torch import Tensor, nn

from tutelage import ops
from tutelage.backends import kernels
from tutelage.config import MixtureConfig, ModelConfig
from tutelage.model.feed_forward import FeedForward

BALANCE_RATE = 4  # a bias's step, in learning rates: the paper's 0.001, scaled so that it keeps up in a short run


class Router(nn.Module):
    """Chooses a token's experts by score plus bias, and weighs them by score alone.

    The bias has no gradient. Where it is trained, it evens out the experts' loads in place of an auxiliary loss.
    """

    load: Tensor

    def __init__(self, config: MixtureConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        if config.softmax:
            self.register_buffer("bias", torch.zeros(config.experts), persistent=False)
        else:
            self.bias = nn.Parameter(torch.zeros(config.experts))
        self.register_buffer("load", torch.zeros(config.experts), persistent=False)  # tokens, in this step so far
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


class Mixture(nn.Module):
    def __init__(self, config: MixtureConfig, model: ModelConfig) -> None:
        super().__init__()
        self.activation, self.width = config.expert.activation, model.width
        self.router = Router(config, model.width)
        self.experts = nn.ModuleList(FeedForward(config.expert, model) for _ in range(config.experts))
        self.shared = FeedForward(config.shared, model) if config.shared else None

    def forward(self, x: Tensor) -> Tensor:
        routing = self.router(x)

        def through(name: str, y: Tensor) -> Tensor:
            return kernels.grouped_linear(y, routing, [getattr(expert, name) for expert in self.experts])

        copies = kernels.permute(x, routing)
        hidden = kernels.activate(through("gate", copies), self.activation, through("up", copies))
        y = kernels.unpermute(through("down", hidden), routing, self.width)
        return y + self.shared(x) if self.shared else y
