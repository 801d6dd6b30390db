"""One row times a matrix, which is all that decoding one stream does. Its speed is that of reading the weights.

A program fetches its first weights before it waits for x, and each later tile while it works on the one before. For a
mixture of experts, `chosen` names each row's matrix, and `weights` and `scales` are tables of addresses.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutelage.backends.cuda.graphs import constant
from tutelage.backends.cuda.launch import await_inputs, launch, release_next
from tutelage.packing import QuantizedWeight

MAX_EXPERT_TOKENS = 64  # with more, it is faster to read each expert once for all its rows
DENSE = {"OUTPUTS": 4, "TILE": 1024, "num_warps": 4}
PACKED = {"OUTPUTS": 16, "TILE": 512, "num_warps": 8}


@triton.jit
def _matrix(first: tl.tensor, addresses: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    if chosen is not None:
        await_inputs()
        first = tl.multiple_of(tl.load(addresses + tl.load(chosen + tl.program_id(1))).to(first.dtype), 16)
    return first


@triton.jit
def _dense(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    addresses: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    LATE: tl.constexpr = False,
) -> None:
    output, column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, TILE)[None, :]
    at = _matrix(weights, addresses, chosen) + output[:, None].to(tl.int64) * inputs + column
    real, sums = output[:, None] < outputs, tl.zeros((OUTPUTS, TILE), tl.float32)
    tile = tl.load(at, real & (column < inputs), 0, eviction_policy="evict_first")
    await_inputs()
    if not LATE:
        release_next()
    for start in range(0, inputs, TILE):
        following = tl.load(
            at + start + TILE, real & (start + TILE + column < inputs), 0, eviction_policy="evict_first"
        )
        part = tl.load(x + tl.program_id(1) * inputs + start + column, start + column < inputs, 0)
        sums += tile.to(part.dtype).to(tl.float32) * part.to(tl.float32)
        tile = following
    if LATE:
        release_next()
    tl.store(out + tl.program_id(1) * outputs + output, tl.sum(sums, 1), output < outputs)


@triton.jit
def _packed(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    addresses: tl.tensor,
    scale_addresses: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    BITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    LATE: tl.constexpr = False,
) -> None:
    """A word is 32 bits of one output's weights. A group has BITS words, and a block has 16 outputs.

    Converting integers would take longer than reading them. But an integer under 2^24, read as the bits of a float,
    is already itself times 2^-149. So a weight is only masked, and x is scaled to make up for where its bits lie.
    """
    count: tl.constexpr = (inputs + 31) // 32 * BITS
    step: tl.constexpr = TILE * 4 // OUTPUTS  # words of each output in a tile
    # A row of a tile is one thread's 16 bytes: a word each of 4 outputs. The last axis is the weights of a word.
    block, row = tl.program_id(0) * OUTPUTS // 16, tl.arange(0, TILE)[:, None, None]
    word, own = row // (OUTPUTS // 4), tl.arange(0, 32 // BITS)[None, None, :]
    lane = (tl.program_id(0) * (OUTPUTS // 4) % 4 + row % (OUTPUTS // 4)) * 4 + tl.arange(0, 4)[None, :, None]
    bit = own % 4 * 8 + own // 4 * 4
    masks, factors = (1 << BITS) - 1 << bit % 16, (227 - bit % 16 << 23).to(tl.float32, bitcast=True)  # 2^(100 - bit)
    words = _matrix(words, addresses, chosen) + block.to(tl.int64) * count * 16 + lane
    scales = _matrix(scales, scale_addresses, chosen) + block * (count // BITS) * 16 + lane
    tile = tl.load(words + word * 16, word < count, 0, eviction_policy="evict_first")
    scale, sums = tl.load(scales + word // BITS * 16, word < count, 0), tl.zeros((TILE, 4, 1), tl.float32)
    await_inputs()
    if not LATE:
        release_next()
    for start in range(0, count, step):
        later, column = start + step + word, (start + word) * (32 // BITS) + own
        following = tl.load(words + later * 16, later < count, 0, eviction_policy="evict_first")
        following_scale = tl.load(scales + later // BITS * 16, later < count, 0)
        part = tl.load(x + tl.program_id(1) * inputs + column, column < inputs, 0).to(tl.float32)
        unsigned = tile ^ -0x7F7F7F80 if BITS == 8 else tile  # each weight plus half its range
        tiny = (unsigned >> bit // 16 * 16 & masks).to(tl.float32, bitcast=True)
        products = tl.sum(tiny * (part * factors), 2, keep_dims=True) * 2.0**49
        sums += (products - tl.sum(part, 2, keep_dims=True) * (1 << BITS - 1)) * scale.to(tl.float32)
        tile, scale = following, following_scale
    if LATE:
        release_next()
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    tl.store(out + tl.program_id(1) * outputs + output, tl.sum(tl.reshape(sums, (step, OUTPUTS)), 0), output < outputs)


def matvec(x: Tensor, matrices: list[Any], chosen: Tensor | None = None) -> Tensor:
    """x [T, inputs] -> [T, outputs]: each row by the matrix that is `chosen` [T] for it, or else by the first."""

    def addresses(tensors: list[Tensor]) -> Tensor | None:
        return None if chosen is None else constant(tuple(each.data_ptr() for each in tensors), x.device)

    first, x = matrices[0], x.contiguous()
    if isinstance(first, Tensor):
        out = x.new_empty(len(x), len(first))
        grid = triton.cdiv(len(first), DENSE["OUTPUTS"]), len(x)
        launch(_dense, grid, x, first, out, chosen, addresses(matrices), *first.shape, **DENSE)
        return out
    out, tables = x.new_empty(len(x), first.outputs), (addresses([each[i] for each in matrices]) for i in (0, 1))
    grid, sizes = (triton.cdiv(first.outputs, PACKED["OUTPUTS"]), len(x)), (first.outputs, first.inputs, first.bits)
    launch(_packed, grid, x, first.values.view(torch.int32), first.scales, out, chosen, *tables, *sizes, **PACKED)
    return out


def packed_experts(experts: Sequence[Any]) -> list[Any]:
    """The matrices of these linear layers, or none if a layer is more than one matrix that `matvec` can read."""
    matrices = [getattr(expert, "packed", getattr(expert, "weight", None)) for expert in experts]
    return matrices if all(map(is_streamable, matrices)) and experts[0].bias is None else []


def is_streamable(matrix: object) -> bool:
    return isinstance(matrix, QuantizedWeight) or (isinstance(matrix, Tensor) and matrix.is_contiguous())
