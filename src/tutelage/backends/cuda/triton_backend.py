"""The backend of NVIDIA's GPUs, with our kernels. It imports Triton only when one is first needed."""

import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tutelage import ops
from tutelage.backends.attention import Attend
from tutelage.backends.cuda.backend import CudaBackend
from tutelage.backends.cuda.graphs import constant
from tutelage.backends.runner import Runner
from tutelage.backends.self_check import passes
from tutelage.batch import Batch, Replay
from tutelage.config import Activation, ModelConfig
from tutelage.packing import ExactWeight, Layout, QuantizedWeight

MAX_FUSED_ROWS = 256  # with more rows, it is faster to dequantize the weight first
MAX_NORM_WIDTH = 2**14


def has_triton() -> bool:
    """It comes with torch for CUDA on Linux, and builds its launchers with a C compiler."""
    compilers = map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))
    return importlib.util.find_spec("triton") is not None and any(compilers)


def _is_trusted() -> bool:
    """Under --compile, torch fuses the plain operations itself."""
    if torch.compiler.is_compiling():
        return False
    return passes("cuda", "decoding" if torch.is_inference_mode_enabled() else "training")


def _takes_kernel(x: Tensor) -> bool:
    return x.ndim in (2, 3) and x.numel() > 0 and _is_trusted()


def _is_decoding() -> bool:
    return torch.is_inference_mode_enabled() and _is_trusted()


class TritonBackend(CudaBackend):
    checked_parts = "plain", "training", "decoding"
    serves_quantized = stacks_weights = True
    slots, step_tokens = 256, 2048

    def runner(self, layout: Layout) -> type[Runner]:
        if not passes("cuda", "decoding"):
            return super().runner(layout)
        from tutelage.backends.cuda.runner import GraphRunner

        return GraphRunner

    def has_flash_attention(self, config: ModelConfig, dtype: torch.dtype) -> bool:
        fits = all(key == value <= 256 for _, key, value in (layer.mixer.cached for layer in config.layers))
        return fits and dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0) and _is_trusted()

    def packed_attention(self, config: ModelConfig, batch: Batch, dtype: torch.dtype) -> Attend:
        if not self.has_flash_attention(config, dtype):
            return super().packed_attention(config, batch, dtype)
        from tutelage.backends.cuda.tree_attention import TreeAttention

        return TreeAttention(config, batch)

    def replay(self, model: Any) -> Replay | None:
        """In training, the host gives experts and recurrent layers their rows, which a graph cannot capture."""
        if model.config.recurrent or model.routers or not self.has_flash_attention(model.config, model.norm.dtype):
            return None
        from tutelage.backends.cuda.training import TrainingGraphs

        return TrainingGraphs(model)

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if not _is_trusted():
            return super().dequantize(weight, dtype)
        from tutelage.backends.cuda.matmul import dequantize

        return dequantize(weight, dtype)

    def quantized_matmul(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if not (0 < len(x) <= MAX_FUSED_ROWS and _is_trusted()):
            return super().quantized_matmul(x, weight)
        from tutelage.backends.cuda.matmul import quantized_matmul

        return quantized_matmul(x, weight)

    def linear(self, x: Tensor, weight: Tensor | QuantizedWeight | ExactWeight, bias: Tensor | None) -> Tensor:
        from tutelage.backends.cuda.matvec import is_streamable, matvec

        if not (len(x) == 1 and is_streamable(weight) and _is_decoding()):
            return super().linear(x, weight, bias)
        y = matvec(x, [weight])
        return y if bias is None else y + bias.to(x.dtype)

    def grouped_linear(self, x: Tensor, routing: ops.Routing, experts: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        from tutelage.backends.cuda.matvec import MAX_EXPERT_TOKENS, matvec, packed_experts

        few = len(routing.experts) <= MAX_EXPERT_TOKENS and _is_decoding()
        if few and (matrices := packed_experts(experts)):
            return matvec(x, matrices, routing.experts.flatten()[routing.order])
        return ops.grouped_linear(x, routing, experts)

    def select(self, x: Tensor, indices: Tensor) -> Tensor:
        return ops.select(x, constant(tuple(indices.tolist()), x.device))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        from tutelage.backends.cuda.elementwise import Add

        return Add.apply(x, y) if _takes_kernel(x) else x + y

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        if bias is not None or x.shape[-1] > MAX_NORM_WIDTH or not _takes_kernel(x):
            return ops.norm(x, weight, bias, eps, dtype)
        from tutelage.backends.cuda.elementwise import RmsNorm

        return RmsNorm.apply(x, weight, eps, dtype)

    def rope(self, x: Tensor, sincos: Tensor) -> Tensor:
        from tutelage.backends.cuda.elementwise import Rope

        return Rope.apply(x, sincos) if _takes_kernel(x) else ops.rope(x, sincos)

    def activate(self, x: Tensor, activation: Activation, up: Tensor | None) -> Tensor:
        if activation not in ("silu", "gelu_tanh") or up is None or x.ndim != 2 or not _takes_kernel(x):
            return ops.activate(x, activation, up)
        from tutelage.backends.cuda.elementwise import Glu

        return Glu.apply(x, up, activation != "silu")

    def exp_below_peak(self, logits: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
        from tutelage.backends.cuda.elementwise import exp_below_peak

        return exp_below_peak(logits, peak) if _takes_kernel(logits) else ops.exp_below_peak(logits, peak)
