"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019)."""

from typing import Literal

import torch
from torch import Tensor, nn

from tutelage.backends import kernels


class Norm(nn.Module):
    """Its output has type `dtype`, so the norm that starts a sublayer sets the precision of its matmuls."""

    def __init__(self, size: int, kind: Literal["layer", "rms"], eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if kind == "layer" else None
        self.eps = eps
        self.dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, self.bias, self.eps, self.dtype)


class Cast(nn.Module):
    """Takes the place of a sublayer's first norm in a post-norm model, and only sets the precision."""

    dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class OutputNorm(Norm):
    """Ends a sublayer. Its output joins the residual stream, and stays fp32 because it can overflow fp16."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, self.bias, self.eps, torch.float32)


class FixedNorm(nn.Module):
    """RMSNorm with a constant weight."""

    weight: Tensor

    def __init__(self, size: int, eps: float, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("weight", torch.full((size,), scale), persistent=False)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, None, self.eps, x.dtype)
