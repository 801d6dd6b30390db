"""The operations of a model in plain torch: the oracle against which every backend's kernels are tested.

Models call them through `backends.kernels`. Each works in its input's type. Shapes use T for tokens, H for heads and
d for a head's size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.config import Activation, MoEConfig, QueryScaling
from tutelage.packing import GROUP, ExactWeight, QuantizedWeight, dequantize, pack, unpack_rows

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}

MIN_LOG_DECAY = -20.0  # a smaller decay is as good as 0, and would lead to slow, denormal floats
LONG_ROPE = 2**24  # added to a sequence's positions to select LongRoPE's second row of frequencies


def embedding(ids: Tensor, table: Tensor | QuantizedWeight) -> Tensor:
    """Rows of a table, in fp32: ids [T] -> [T, D]."""
    return F.embedding(ids, table).float() if isinstance(table, Tensor) else unpack_rows(table, ids)


def linear(x: Tensor, weight: Tensor | QuantizedWeight | ExactWeight, bias: Tensor | None) -> Tensor:
    """x [T, inputs] -> [T, outputs]."""
    weight = weight if isinstance(weight, Tensor) else dequantize(weight)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def matmul(
    a: Tensor, b: Tensor, *, onto: Tensor | None = None, scale: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    """scale * a @ b, computed in a's type. It is added in place `onto` a matrix, or else returned in `dtype`."""
    if onto is not None and onto.dtype == a.dtype:
        return onto.addmm_(a, b.to(a.dtype), alpha=scale)
    y = a @ b.to(a.dtype)
    return (y if scale == 1 else y.mul_(scale)).to(dtype or a.dtype) if onto is None else onto.add_(y, alpha=scale)


def bmm(a: Tensor, b: Tensor, *, onto: Tensor, scale: float = 1.0) -> Tensor:
    """`matmul` for stacks of matrices."""
    return onto.baddbmm_(a, b, alpha=scale)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """LayerNorm over the last axis when there is a bias, else RMSNorm. Computed in fp32 and returned as `dtype`."""
    if bias is None:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(dtype)
    return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(dtype)


def sincos(positions: Tensor, frequencies: Tensor, amplitude: float, growth: QueryScaling) -> Tensor:
    """The sines, then the cosines, of each position's angles: [T] and frequencies [1 or 2, F] -> [T, 2F]."""
    plain = positions[:, None] % LONG_ROPE
    angles = plain * frequencies[positions // LONG_ROPE]
    scale = amplitude * (1 + growth.rate * (plain // growth.period).log1p()) if growth.rate else amplitude
    return torch.cat([angles.sin(), angles.cos()], dim=-1) * scale


def rope(x: Tensor, sincos: Tensor) -> Tensor:
    """RoPE (Su et al., 2021): rotate each pair (x[i], x[i + d/2]) of x [T, H, d or more] by sincos [T or 1, d]."""
    sin, cos = sincos[:, None].chunk(2, -1)
    x1, x2, rest = x.tensor_split([sin.shape[2], 2 * sin.shape[2]], -1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], -1).to(x.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """softmax(scale * q k^T) v for q [Q, H, d] and k, v [K, KV, d]. With no mask [Q, K] it is causal, and Q is K."""
    if v.shape[2] != k.shape[2]:  # torch's fused kernel needs equal head sizes
        widest = max(k.shape[2], v.shape[2])
        q, k, padded = (F.pad(x, (0, widest - x.shape[2])) for x in (q, k, v))
        return attention(q, k, padded, scale, mask)[..., : v.shape[2]]
    q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
    mask = None if mask is None else mask[None, None]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)


def causal_mask(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """Which keys of its own sequence each query sees: [Q, K]."""
    queries = query_positions[:, None]
    earlier = key_positions <= queries
    return earlier if window is None else earlier & (key_positions > queries - window)


def activate(x: Tensor, activation: Activation, up: Tensor | None) -> Tensor:
    """activation(x), times `up` if given. With SiLU that is SwiGLU (Shazeer, 2020)."""
    y = ACTIVATIONS[activation](x)
    return y if up is None else y * up


def softcap(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit)


def softplus(x: Tensor, bias: Tensor) -> Tensor:
    """log(1 + exp(x + bias)), in fp32. It gives the step size dt of each head of a recurrent layer."""
    return F.softplus(x.float() + bias)


def select(x: Tensor, indices: Tensor) -> Tensor:
    """Some dimensions of each head: x [T, H, d] -> [T, H, len(indices)]."""
    return x.flatten(0, 1).index_select(1, indices.to(x.device)).unflatten(0, x.shape[:2])


def concat(x: Tensor, y: Tensor) -> Tensor:
    """Each head of x, followed by the same head of y."""
    return torch.cat([x, y], -1)


def per_head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, H, inputs] and weight [H, outputs, inputs] -> [T, H, outputs]."""
    return torch.einsum("thi,hoi->tho", x, weight.to(x.dtype))


def multi_lora(x: Tensor, y: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """y[t] += x[t] a[i] b[i], where i = ids[t], or nothing where that is -1. y may be changed in place.

    a is [adapters, inputs, rank] and b [adapters, rank, outputs], both padded with zeros.
    """
    for index in range(len(a)):
        rows = (ids[: len(x)] == index).nonzero()[:, 0]
        y[rows] += x[rows] @ a[index, : x.shape[1]].to(x.dtype) @ b[index, :, : y.shape[1]].to(x.dtype)
    return y


class Routing(NamedTuple):
    experts: Tensor  # [T, K]: each token's top K
    weights: Tensor  # [T, K]
    order: Tensor  # [T * K]: the (token, expert) pairs, sorted by expert
    sizes: list[int]  # how many tokens each expert has


def route(x: Tensor, weight: Tensor, bias: Tensor, config: MoEConfig) -> Routing:
    """Group-limited top-k routing (DeepSeek-V3, 2024). The bias affects which experts are chosen, not their weights."""
    logits = F.linear(x.float(), weight.float())
    scores = logits.softmax(1) if config.softmax else logits.sigmoid()
    biased = (scores + bias).detach().unflatten(1, (config.groups, -1))
    if config.active_groups < config.groups:  # a group's score is the sum of its two best experts'
        worst = biased.topk(2).values.sum(2).topk(config.groups - config.active_groups, largest=False).indices
        biased = biased.scatter(1, worst[..., None].expand(-1, -1, biased.shape[2]), -torch.inf)
    experts = biased.flatten(1).topk(config.active).indices
    weights = scores.gather(1, experts)
    if config.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    sizes = experts.flatten().bincount(minlength=config.experts).tolist()
    return Routing(experts, config.scale * weights, experts.flatten().argsort(stable=True), sizes)


def permute(x: Tensor, routing: Routing) -> Tensor:
    """A copy of each token for each of its experts. Only `grouped_linear` and `unpermute` know the layout."""
    return x.index_select(0, routing.order // routing.experts.shape[1])


def grouped_linear(x: Tensor, routing: Routing, experts: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """Each copy through its own expert's linear layer."""
    return torch.cat([expert(rows) for expert, rows in zip(experts, x.split(routing.sizes), strict=True)])


def unpermute(x: Tensor, routing: Routing, hidden_size: int) -> Tensor:
    """The weighted sum of each token's copies: [T, hidden_size]."""
    copies = x.index_select(0, routing.order.argsort()).view(*routing.weights.shape, hidden_size)
    return (copies * routing.weights[..., None]).sum(1)


def quantize_into(weight: Tensor, peak: int, values: Tensor, scales: Tensor) -> None:
    """Round to nearest, into a `QuantizedWeight`'s tensors. A group's largest weight becomes the integer `peak`."""
    bits = values.shape[2]
    groups = F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    low, high = groups.amin(-1), groups.amax(-1)
    steps = (torch.where(high >= -low, high, low) / peak).half().float()
    integers = groups.div_(steps.masked_fill(steps == 0, 1).unsqueeze(-1)).round_()
    top = 2 ** (bits - 1) - 1
    values[:], scales[:] = pack(integers.clamp_(-max(top, abs(peak)), top), steps, bits, weight.shape[1])[:2]
