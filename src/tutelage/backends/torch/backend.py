"""Everything that depends on the kind of device."""

from typing import ClassVar

import torch
from torch import Tensor

from tutelage import ops
from tutelage.backends.attention import Attend
from tutelage.backends.runner import Runner
from tutelage.backends.self_check import Part, passes
from tutelage.backends.torch import autograd
from tutelage.backends.torch.attention import PackedAttention
from tutelage.backends.torch.runner import TorchRunner
from tutelage.batch import Batch
from tutelage.config import Activation, ModelConfig
from tutelage.hardware import host_memory
from tutelage.options import Device, Precision
from tutelage.packing import ExactWeight, Layout, QuantizedWeight, dequantize


class Backend:
    """The defaults are plain torch. A method that has the name of a function of `ops` replaces it on this device."""

    name: ClassVar[Device]
    checked_parts: ClassVar[tuple[Part, ...]] = ("plain",)  # each is compared with the oracle before its first use

    serves_by_default = True  # whether `--device auto` takes it for inference
    serves_quantized = False  # whether it has kernels for INT8 and INT4 weights
    slots, step_tokens = 64, 256  # the most requests that an engine runs together, and the most tokens in its step

    micro_batch_tokens = 1024  # more costs memory and gains no speed
    overhead_bytes = 0.45e9  # the libraries' own memory
    chunk_factor = 1  # a device that needs more work to be busy takes this many times the usual chunk of logits
    uses_host_memory = False  # whether its tensors compete with other ranks' and with copies kept on the host

    process_group = "gloo"  # torch.distributed's backend

    def is_available(self) -> bool:
        return torch.get_device_module(self.name).is_available()

    def is_usable(self) -> bool:
        """Whether the device is here, and torch computes correctly on it."""
        return self.is_available() and ("plain" not in self.checked_parts or passes(self.name, "plain"))

    def describe(self) -> str:
        """The hardware, for a bug report."""
        return "available"

    @property
    def serves_adapters(self) -> bool:
        """Whether its runners can mix several LoRA adapters in one batch."""
        return False

    @property
    def prefers_int8(self) -> bool:
        """Whether serving and rollouts quantize by default."""
        return False

    @property
    def prepacks(self) -> bool:
        """Whether it has kernels for an `ExactWeight`."""
        return False

    def max_ranks(self) -> int | None:
        """How many processes of a job one machine can run. None is any number."""
        return 1

    def set_device(self, local_rank: int) -> None:
        """Give this process its own device."""

    def memory(self) -> int:
        """Total bytes, not free ones, so that the same command always gets the same plan."""
        return host_memory()

    def cache_bytes(self) -> int:
        """What a KV cache may take by default, once the model is loaded."""
        return 2**30

    def training_precision(self) -> Precision:
        """The fastest type. One that torch only emulates on this hardware is several times slower than fp32."""
        return "fp32"

    def serving_precision(self) -> Precision:
        return self.training_precision()

    def usual_micro_batch(self, config: ModelConfig) -> int:
        """Tokens. A tiny model takes up to 8 times as many, since its time is mostly overhead."""
        return self.micro_batch_tokens * min(8, max(1, 2**13 // (config.hidden_size * len(config.layers))))

    def runner(self, layout: Layout) -> type[Runner]:
        return TorchRunner

    def packed_attention(self, config: ModelConfig, batch: Batch, dtype: torch.dtype) -> Attend:
        """Differentiable attention for one pass over this batch."""
        return PackedAttention(config, batch)

    def empty_weight(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Memory for a quantized weight."""
        return torch.empty(shape, dtype=dtype, device=device)

    matmul = staticmethod(ops.matmul)

    def quantized_matmul(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        """x @ weight^T, with no gradient."""
        return self.matmul(x, dequantize(weight, x.dtype).T)

    def linear(self, x: Tensor, weight: Tensor | QuantizedWeight | ExactWeight, bias: Tensor | None) -> Tensor:
        if not isinstance(weight, QuantizedWeight):
            return ops.linear(x, weight, bias)
        y = autograd.QuantizedLinear.apply(x, weight, self)
        return y if bias is None else y + bias.to(x.dtype)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        if bias is None:
            return autograd.RmsNorm.apply(x.float(), weight, eps, dtype)
        return ops.norm(x, weight, bias, eps, dtype)

    def rope(self, x: Tensor, sincos: Tensor) -> Tensor:
        if rest := x.shape[2] - sincos.shape[1]:
            rotated, unrotated = x.split([sincos.shape[1], rest], 2)
            return torch.cat([self.rope(rotated, sincos), unrotated], 2)
        return autograd.Rope.apply(x, *sincos[:, None].chunk(2, dim=-1))

    def activate(self, x: Tensor, activation: Activation, up: Tensor | None) -> Tensor:
        if activation == "silu" and up is not None:
            return autograd.SwiGlu.apply(x, up)
        return ops.activate(x, activation, up)
