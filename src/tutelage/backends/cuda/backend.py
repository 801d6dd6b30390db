"""The backend of NVIDIA's GPUs. Without Triton, it decodes in plain torch."""

import importlib.util

import torch
from torch import Tensor

from tutelage.backends.attention import Attend
from tutelage.backends.cuda.flash_attention import FlashAttention, supports_flash
from tutelage.backends.runner import Runner
from tutelage.backends.self_check import passes
from tutelage.backends.torch.backend import Backend
from tutelage.batch import Batch
from tutelage.config import ModelConfig
from tutelage.options import Precision
from tutelage.packing import Layout, QuantizedWeight

HAS_TRITON = importlib.util.find_spec("triton") is not None  # it comes with torch for CUDA, on Linux
MAX_FUSED_ROWS = 256  # with more rows, it is faster to dequantize the weight first


def _uses_triton() -> bool:
    return HAS_TRITON and passes("cuda", "decoding")


class CudaBackend(Backend):
    name = "cuda"
    checked_parts = ("plain", "training", "decoding") if HAS_TRITON else ("plain", "training")
    serves_quantized = HAS_TRITON
    slots, step_tokens = (256, 2048) if HAS_TRITON else (Backend.slots, Backend.step_tokens)
    micro_batch_tokens = 4096
    overhead_bytes = 0.8e9
    chunk_factor = 64
    process_group = "cpu:gloo,cuda:nccl"

    def describe(self) -> str:
        card = torch.cuda.get_device_properties()
        return f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"

    def max_ranks(self) -> int:
        return torch.cuda.device_count()

    def set_device(self, local_rank: int) -> None:
        torch.cuda.set_device(local_rank)

    def memory(self) -> int:
        return torch.cuda.mem_get_info()[1]

    def cache_bytes(self) -> int:
        """A quarter of the card, or half of what is free if that is less, so that a second model still fits."""
        free, total = torch.cuda.mem_get_info()
        return min(total // 4, (free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) // 2)

    def training_precision(self) -> Precision:
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"  # tensor cores came with Volta

    def runner(self, layout: Layout) -> type[Runner]:
        if not _uses_triton():
            return super().runner(layout)
        from tutelage.backends.cuda.runner import GraphRunner

        return GraphRunner

    def packed_attention(self, config: ModelConfig, batch: Batch, dtype: torch.dtype) -> Attend:
        if supports_flash(config, batch.tokens.device, dtype) and passes("cuda", "training"):
            return FlashAttention(config, batch)
        return super().packed_attention(config, batch, dtype)

    def quantized_matmul(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        if not (0 < len(x) <= MAX_FUSED_ROWS and _uses_triton()):
            return super().quantized_matmul(x, weight)
        from tutelage.backends.cuda.matmul import quantized_matmul

        return quantized_matmul(x, weight)
