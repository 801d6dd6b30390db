"""Apple's GPU, on plain torch."""

from tutelage.backends.torch.backend import Backend


class MpsBackend(Backend):
    name = "mps"
    serves_by_default = False  # the CPU beside it has quantized kernels
