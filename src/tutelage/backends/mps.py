"""Apple's GPU, on plain torch."""

import torch

from tutelage.backends.torch.backend import Backend


class MpsBackend(Backend):
    name = "mps"
    serves_by_default = False  # the CPU beside it has quantized kernels

    def is_available(self) -> bool:
        return torch.backends.mps.is_available()
