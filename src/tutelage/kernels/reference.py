"""The operations in plain torch: what training runs, and what the compiled kernels are tested against.

An operation works in the type of its input. Given something that is not a tensor, it calls that object's method of
the same name instead, which is how `cpu.record` watches the model run.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.config import Activation, Growth, MixtureConfig
from tutelage.kernels.fused import ops as fused
from tutelage.kernels.fused.call import fits
from tutelage.kernels.gradients import PackedProduct, RmsNorm, Rotation, SwiGlu
from tutelage.kernels.packing import Packed, unpack_rows

P = ParamSpec("P")
R = TypeVar("R")

# Torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
WIDE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}

FADED = -20.0  # the least logarithm of a fading: less is as good as 0, and would make slow, denormal floats
LONG = 2**24  # added to the positions of a sequence that takes the second row of frequencies


def operation(function: Callable[Concatenate[Tensor, P], R]) -> Callable[Concatenate[Tensor, P], R]:
    @wraps(function)
    def dispatch(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if isinstance(x, Tensor):
            return function(x, *args, **kwargs)
        return getattr(x, function.__name__)(*args, **kwargs)

    return dispatch


@operation
def lookup(ids: Tensor, table: Tensor | Packed) -> Tensor:
    """Rows of a table, in fp32: ids [T] -> [T, D]."""
    return F.embedding(ids, table).float() if isinstance(table, Tensor) else unpack_rows(table, ids)


@operation
def linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
    """x [T, inputs] -> [T, outputs]."""
    if isinstance(weight, Tensor) and fused.multiplies(x, weight.T):
        y = fused.Linear.apply(x, weight)
    elif isinstance(weight, Tensor):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if WIDE and x.is_cpu and x.dtype == torch.float32 and weight.numel() >= 2**16 and len(x) and not learns:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)
    else:
        y = PackedProduct.apply(x, weight)
    return y if bias is None else y + bias.to(x.dtype)


@operation
def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """LayerNorm over the last axis when there is a bias, else RMSNorm. Computed in fp32 and returned as `dtype`."""
    if bias is None and dtype != torch.float16 and weight.shape == x.shape[-1:] and fits(x, weight):
        return fused.RmsNorm.apply(x, weight, eps, dtype)
    if bias is None:
        return RmsNorm.apply(x.float(), weight, eps, dtype)
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(dtype)


@operation
def waves(positions: Tensor, frequencies: Tensor, amplitude: float, growth: Growth) -> Tensor:
    """The sines, then the cosines, of each position: [T] and frequencies [1 or 2, F] -> [T, 2F]."""
    places = positions[:, None] % LONG
    angles = places * frequencies[positions // LONG]
    height = amplitude * (1 + growth.rate * (places // growth.period).log1p()) if growth.rate else amplitude
    return torch.cat([angles.sin(), angles.cos()], dim=-1) * height


@operation
def rotate(x: Tensor, waves: Tensor) -> Tensor:
    """Rotary positions: turn each pair (x[i], x[i + d/2]) of x [T, H, d or more] by the angles of waves [T or 1, d]."""
    if waves.shape[1] <= x.shape[2] and fits(x, waves[:, ::2]):
        return fused.Rotation.apply(x, waves)
    if rest := x.shape[2] - waves.shape[1]:
        first, last = x.split([waves.shape[1], rest], 2)
        return torch.cat([rotate(first, waves), last], 2)
    return Rotation.apply(x, *waves[:, None].chunk(2, dim=-1))


@operation
def activate(x: Tensor, activation: Activation, gated: Tensor | None) -> Tensor:
    """activation(x), times `gated` where there is one."""
    if activation in ("silu", "gelu_tanh") and gated is not None and gated.shape == x.shape and fits(x, gated):
        return fused.Gate.apply(x, gated, activation != "silu")
    if activation == "silu" and gated is not None:
        return SwiGlu.apply(x, gated)
    y = ACTIVATIONS[activation](x)
    return y if gated is None else y * gated


@operation
def cap(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit)


@operation
def fading(x: Tensor, offset: Tensor, log_rate: Tensor) -> Tensor:
    """The logarithm of the share of its state that each head keeps: [T, H], in fp32."""
    return -log_rate.exp() * F.softplus(x.float() + offset)


@operation
def pick(x: Tensor, places: Tensor) -> Tensor:
    """Some numbers of each head: x [T, H, d] -> [T, H, len(places)]."""
    return x.flatten(0, 1).index_select(1, places.to(x.device)).unflatten(0, x.shape[:2])


@operation
def join(x: Tensor, y: Tensor) -> Tensor:
    """Each head of x, and then the same head of y."""
    return torch.cat([x, y], -1)


@operation
def per_head(x: Tensor, weight: Tensor) -> Tensor:
    """A matrix for each head: x [T, H, inputs] and weight [H, outputs, inputs] -> [T, H, outputs]."""
    return torch.einsum("thi,hoi->tho", x, weight.to(x.dtype))


class Routing(NamedTuple):
    experts: Tensor  # [T, K]
    weights: Tensor  # [T, K]
    order: Tensor  # [T * K]: the choices, sorted by expert
    sizes: list[int]  # how many choices each expert has


@operation
def route(x: Tensor, weight: Tensor, bias: Tensor, config: MixtureConfig) -> Routing:
    logits = F.linear(x.float(), weight.float())
    scores = logits.softmax(1) if config.softmax else logits.sigmoid()
    merits = (scores + bias).detach().unflatten(1, (config.groups, -1))
    if config.active_groups < config.groups:  # a group is as good as its two best experts
        worst = merits.topk(2).values.sum(2).topk(config.groups - config.active_groups, largest=False).indices
        merits = merits.scatter(1, worst[..., None].expand(-1, -1, merits.shape[2]), -torch.inf)
    experts = merits.flatten(1).topk(config.active).indices
    weights = scores.gather(1, experts)
    if config.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    sizes = experts.flatten().bincount(minlength=config.experts).tolist()
    return Routing(experts, config.scale * weights, experts.flatten().argsort(stable=True), sizes)


@operation
def spread(x: Tensor, routing: Routing) -> Tensor:
    """A copy of each token for each of its experts, in a layout that only `routed` and `combine` know."""
    return x.index_select(0, routing.order // routing.experts.shape[1])


@operation
def routed(x: Tensor, routing: Routing, projections: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """Each copy through its own expert's projection."""
    return torch.cat([project(rows) for project, rows in zip(projections, x.split(routing.sizes), strict=True)])


@operation
def combine(x: Tensor, routing: Routing, width: int) -> Tensor:
    """The weighted sum of each token's copies: [T, width]."""
    copies = x.index_select(0, routing.order.argsort()).view(*routing.weights.shape, width)
    return (copies * routing.weights[..., None]).sum(1)
