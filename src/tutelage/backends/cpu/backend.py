"""The CPU's backend. It imports Numba only when a kernel is first needed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage import ops
from tutelage.backends.attention import Attend
from tutelage.backends.cpu.arena import allocate
from tutelage.backends.cpu.train import autograd as fused
from tutelage.backends.cpu.train.autograd import supports
from tutelage.backends.runner import Runner
from tutelage.backends.self_check import failed, passes
from tutelage.backends.torch.attention import PackedAttention
from tutelage.backends.torch.backend import Backend
from tutelage.batch import Batch
from tutelage.config import Activation, ModelConfig
from tutelage.ops import LONG_ROPE
from tutelage.options import Precision
from tutelage.packing import GROUP, LANES, ExactWeight, Layout, QuantizedWeight, dequantize

# Torch gives fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class CpuBackend(Backend):
    name = "cpu"
    checked_parts = "training", "decoding"
    serves_quantized = uses_host_memory = True
    micro_batch_tokens = 512

    def describe(self) -> str:
        from tutelage.backends.cpu.jit import thread_pool

        found = torch.cpu.get_capabilities()
        features = [name for name, has in sorted(found.items()) if has is True and not name.startswith("sse")]
        pool = "not started" if "cpu" in failed else thread_pool()  # starting it may be what crashed
        threads = f"{torch.get_num_threads()} threads; Numba's pool is {pool}"
        return f"{found.get('cpu_name')}; {threads}; {' '.join(features)}"

    @property
    def serves_adapters(self) -> bool:
        return passes("cpu", "decoding")

    @property
    def prefers_int8(self) -> bool:
        """Plain torch dequantizes a weight for each step, which is slower than keeping it in fp32."""
        return passes("cpu", "decoding")

    @property
    def prepacks(self) -> bool:
        return passes("cpu", "decoding")

    def max_ranks(self) -> None:
        return None

    def training_precision(self) -> Precision:
        return "bf16" if fused.NATIVE_BF16 or torch.bfloat16 in fused.WORDS else "fp32"

    def serving_precision(self) -> Precision:
        return "fp32"

    def runner(self, layout: Layout) -> type[Runner]:
        if layout == "dense" or not passes("cpu", "decoding"):
            return super().runner(layout)
        from tutelage.backends.cpu.decode.runner import ExactReplayRunner, ReplayRunner

        return ExactReplayRunner if layout == "exact" else ReplayRunner

    def packed_attention(self, config: ModelConfig, batch: Batch, dtype: torch.dtype) -> Attend:
        return TreeAttention(config, batch)

    def empty_weight(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return allocate(shape, dtype)

    def quantize_into(self, weight: Tensor, peak: int, values: Tensor, scales: Tensor) -> None:
        if not passes("cpu", "decoding"):
            return ops.quantize_into(weight, peak, values, scales)
        from tutelage.backends.cpu.quantize import quantize_into

        padding = 0, -weight.shape[1] % GROUP, 0, -len(weight) % LANES
        padded = F.pad(weight, padding) if any(padding) else weight
        padded = (padded if padded.dtype == torch.bfloat16 else padded.float()).contiguous()
        quantize_into(padded.data_ptr(), padded.itemsize, peak, values.numpy(), scales.view(torch.int16).numpy())
        return None

    matmul = staticmethod(fused.matmul)

    def bmm(self, a: Tensor, b: Tensor, *, onto: Tensor, scale: float = 1.0) -> Tensor:
        """A loop over our matmul beats torch's batched one in fp32, but for tiny matrices, and in emulated bf16."""
        gains = a.itemsize == 4 and a.shape[1] >= 192 and fused.supports_matmul(a[0], b[0])
        if not (gains or fused.is_emulated(a)):
            return onto.baddbmm_(a, b, alpha=scale)
        for left, right, total in zip(a, b, onto, strict=True):
            fused.matmul(left, right, onto=total, scale=scale)
        return onto

    def linear(self, x: Tensor, weight: Tensor | QuantizedWeight | ExactWeight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return super().linear(x, weight, bias)
        if isinstance(weight, ExactWeight):
            weight = dequantize(weight)
        if fused.supports_matmul(x, weight.T) or (x.ndim == 2 and fused.is_emulated(x)):
            y = fused.Linear.apply(x, weight)
            return y if bias is None else y + bias.to(x.dtype)
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if USE_ONEDNN and x.dtype == torch.float32 and weight.numel() >= 2**16 and len(x) and not needs_grad:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        if bias is None and dtype != torch.float16 and weight.shape == x.shape[-1:] and supports(x, weight):
            return fused.RmsNorm.apply(x, weight, eps, dtype)
        return super().norm(x, weight, bias, eps, dtype)

    def rope(self, x: Tensor, sincos: Tensor) -> Tensor:
        if sincos.shape[1] <= x.shape[2] and supports(x, sincos[:, ::2]):
            return fused.Rope.apply(x, sincos)
        return super().rope(x, sincos)

    def activate(self, x: Tensor, activation: Activation, up: Tensor | None) -> Tensor:
        if activation in ("silu", "gelu_tanh") and up is not None and up.shape == x.shape and supports(x, up):
            return fused.Glu.apply(x, up, activation != "silu")
        return super().activate(x, activation, up)


class TreeAttention(PackedAttention):
    """One fused call for the whole batch, where the kernel supports its tensors."""

    def __init__(self, config: ModelConfig, batch: Batch) -> None:
        super().__init__(config, batch)
        self._tree = tree_of(batch)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if supports(q, k, v):
            return fused.Attention.apply(q, k, v, self._tree, scale, self.windows[layer])
        # Torch's backward pass over short blocks takes twice as long in bf16.
        return super().attend(layer, q.float(), k.float(), v.float(), scale).to(q.dtype)


def tree_of(batch: Batch) -> Tensor:
    """[2, T]: the index at which each token's descendants end, and its position."""
    ends = [segment.stop for segment in batch.segments]
    for index, segment in reversed(list(enumerate(batch.segments))):
        if segment.parent is not None:
            ends[segment.parent] = max(ends[segment.parent], ends[index])
    until = torch.tensor(ends).repeat_interleave(torch.tensor([each.stop - each.start for each in batch.segments]))
    return torch.stack([until, batch.positions % LONG_ROPE]).int()
