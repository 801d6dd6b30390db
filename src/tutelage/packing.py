"""Matrices, group-quantized or exact, in the layout that the kernels stream through.

Each `GROUP` inputs of one output share a float16 scale, as in llama.cpp's Q8_0 and Q4_0. A vector of 64 bytes holds
4 inputs of `LANES` outputs, which is what an integer dot-product instruction consumes, so no sum ever crosses lanes.
The layout is the same on every processor. Sizes that do not fill a block are padded with zeros.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
LANES = 16  # floats in a SIMD vector
PAGE = LANES  # tokens in a page of the KV cache, so that a page's scores are one vector

type Layout = Literal["dense", "quantized", "exact"]  # a plain tensor, a `QuantizedWeight` or an `ExactWeight`


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class QuantizedWeight(NamedTuple):
    values: Tensor  # int8 [blocks, groups, bits, LANES, 4]; with 4 bits, a byte holds two values, each plus 8
    scales: Tensor  # float16 [blocks, groups, LANES]
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return self.values.shape[2]


class ExactWeight(NamedTuple):
    values: Tensor  # bfloat16 or float32 [blocks, inputs in whole groups, LANES]
    outputs: int
    inputs: int
    scales: None = None


def pack(integers: Tensor, scales: Tensor, bits: int, inputs: int) -> QuantizedWeight:
    """Lay out `integers` [outputs, groups, GROUP] and `scales` [outputs, groups]."""
    outputs, groups = scales.shape
    padding = -outputs % LANES
    values = F.pad(integers.to(torch.int8), (0, 0, 0, 0, 0, padding))
    values = values.view(torch.int32).view(-1, LANES, groups, 8).permute(0, 2, 3, 1).contiguous()  # 4 inputs at a time
    values = values.unsqueeze(-1).view(torch.int8)
    if bits == 4:
        values = (values[:, :, 0::2] + 8) | (values[:, :, 1::2] + 8) << 4
    scales = F.pad(scales.half(), (0, 0, 0, padding)).view(-1, LANES, groups).transpose(1, 2).contiguous()
    return QuantizedWeight(values, scales, outputs, inputs)


def integers_and_scales(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """What `pack` was given."""
    values = weight.values
    if weight.bits == 4:
        values = torch.stack([values & 15, values >> 4 & 15], dim=3).flatten(2, 3) - 8
    integers = values.view(torch.int32).squeeze(-1).permute(0, 3, 1, 2).contiguous().view(torch.int8)
    return integers.flatten(0, 1)[: weight.outputs], weight.scales.transpose(1, 2).flatten(0, 1)[: weight.outputs]


def dequantize(weight: QuantizedWeight | ExactWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix [outputs, inputs] that the packed values stand for."""
    if isinstance(weight, ExactWeight):
        # Left transposed, since whole vectors are much faster to copy than single numbers.
        by_input = weight.values.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
        return by_input.flatten(1).T[: weight.outputs, : weight.inputs]
    integers, scales = integers_and_scales(weight)
    return integers.float().mul_(scales.unsqueeze(-1)).flatten(1)[:, : weight.inputs].to(dtype)


def unpack_rows(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """Some rows of that matrix."""
    blocks, lanes = rows // LANES, rows % LANES
    values, scales = weight.values[blocks, :, :, lanes], weight.scales[blocks, :, lanes]
    one_row_blocks = QuantizedWeight(values.unsqueeze(3), scales.unsqueeze(2), len(rows), weight.inputs)
    return dequantize(one_row_blocks)
