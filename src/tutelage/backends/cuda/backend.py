"""The backend of NVIDIA's GPUs, in plain torch. `TritonBackend` adds the kernels."""

import torch

from tutelage.backends.torch.backend import Backend
from tutelage.options import Precision


class CudaBackend(Backend):
    name = "cuda"
    micro_batch_tokens = 8192
    overhead_bytes = 0.8e9
    chunk_factor = 64
    kept_logits = 2**32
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
