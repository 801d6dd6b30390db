"""Matmul in fp32 or bf16, after Goto and van de Geijn (2008). `b` is packed one panel at a time, never whole."""

import numpy as np

from tutelage.backends.cpu.simd import bytes_at, kernel, prefetch
from tutelage.backends.cpu.train.call import PANEL, ROWS, Word
from tutelage.backends.cpu.train.matrix import PANEL_ROW, Matrix, aligned, at, pack_columns, pack_rows, part
from tutelage.backends.cpu.train.tile import bf16_tiles, int16_tiles, tiles
from tutelage.packing import LANES


@kernel
def pack(out: Matrix, matrix: Matrix, sizes: np.ndarray, items: range) -> None:
    """Each item is a panel of the matrix, and a row of `out`."""
    depth, columns, word = sizes[:3]
    for item in items:
        first = item * PANEL
        pack_rows(out.address + item * out.stride, part(matrix, 0, first), depth, min(PANEL, columns - first), word)


@kernel
def matmul(out: Matrix, a: Matrix, b: Matrix, sizes: np.ndarray, scale: float, items: range) -> None:
    """Each item is a panel of `b` and a band of `a`'s rows.

    A transposed `a` has been through `pack`, and any other of INT16 words through `quantize_rows`.
    """
    rows, columns, depth, band, word, trans_a, trans_b, add = sizes[:8]
    words, panels = depth if word == Word.FP32 else (depth + 1) // 2, -(-columns // PANEL)
    scratch = np.empty((words + 2 * LANES) * PANEL, np.float32)
    panel = Matrix(aligned(np.int64(scratch.ctypes.data)), PANEL_ROW, 4)
    runs, length = (PANEL, depth * b.size) if trans_b else (depth, PANEL * b.size)
    for item in items:
        first, top = item % panels * PANEL, item // panels * band
        count, bottom = min(PANEL, columns - first), min(rows, top + band)
        if trans_b:
            pack_columns(panel.address, part(b, first, 0), depth, count, word)
        else:
            pack_rows(panel.address, part(b, 0, first), depth, count, word)
        following = part(b, first + PANEL, 0) if trans_b else part(b, 0, first + PANEL)
        for row in range(top, bottom, ROWS):
            stop = min(bottom, row + ROWS)
            for run in range(runs * (row - top) // (bottom - top), runs * (stop - top) // (bottom - top)):
                for line in range(0, length, 64):  # prefetch the next panel
                    prefetch(bytes_at(following.address), run * b.stride + line)
            for later in range(stop, stop + ROWS):
                for line in range(0, PANEL * out.size, 64):
                    prefetch(bytes_at(at(out, later, first)), line)
            if trans_a:
                left = Matrix(a.address + row // PANEL * a.stride + row % PANEL * 4, 4, PANEL_ROW)
            else:
                left = Matrix(a.address + row * a.stride, a.stride, 4)
            operands = part(out, row, first), left, panel, stop - row, count, words, scale, add
            if word == Word.INT16:
                int16_tiles(*operands)
            elif word == Word.BF16:
                bf16_tiles(*operands)
            else:
                tiles(*operands)
    scratch[0] = 0  # Numba frees an array after its last mention
