"""Products of fp32 or bf16 matrices. The right one is packed a panel at a time, so no copy of a weight is kept."""

import numpy as np

from tutelage.kernels.cpu.simd import bytes_at, kernel, prefetch
from tutelage.kernels.fused.call import PANEL, ROWS
from tutelage.kernels.fused.matrix import PANEL_ROW, Matrix, aligned, at, pack_columns, pack_rows, part
from tutelage.kernels.fused.tile import paired_tiles, tiles
from tutelage.kernels.packing import LANES


@kernel
def pack(out: Matrix, matrix: Matrix, sizes: np.ndarray, items: range) -> None:
    """Each item is a panel of the matrix, and a row of `out`."""
    depth, columns, paired = sizes[:3]
    for item in items:
        first = item * PANEL
        pack_rows(out.address + item * out.stride, part(matrix, 0, first), depth, min(PANEL, columns - first), paired)


@kernel
def multiply(out: Matrix, a: Matrix, b: Matrix, sizes: np.ndarray, scale: float, items: range) -> None:
    """Each item is a panel of `b` and a band of `a`'s rows. If `a` is turned, it is what `pack` made of it."""
    rows, columns, depth, band, paired, a_turned, b_turned, add = sizes[:8]
    words, panels = (depth + paired) >> paired, -(-columns // PANEL)
    scratch = np.empty((words + LANES) * PANEL, np.float32)
    panel = Matrix(aligned(np.int64(scratch.ctypes.data)), PANEL_ROW, 4)
    runs, length = (PANEL, depth * b.size) if b_turned else (depth, PANEL * b.size)
    for item in items:
        first, top = item % panels * PANEL, item // panels * band
        count, bottom = min(PANEL, columns - first), min(rows, top + band)
        if b_turned:
            pack_columns(panel.address, part(b, first, 0), depth, count, paired)
        else:
            pack_rows(panel.address, part(b, 0, first), depth, count, paired)
        following = part(b, first + PANEL, 0) if b_turned else part(b, 0, first + PANEL)
        for row in range(top, bottom, ROWS):
            stop = min(bottom, row + ROWS)
            for run in range(runs * (row - top) // (bottom - top), runs * (stop - top) // (bottom - top)):
                for line in range(0, length, 64):  # the next panel arrives from memory meanwhile
                    prefetch(bytes_at(following.address), run * b.stride + line)
            for later in range(stop, stop + ROWS):
                for line in range(0, PANEL * out.size, 64):
                    prefetch(bytes_at(at(out, later, first)), line)
            if a_turned:
                left = Matrix(a.address + row // PANEL * a.stride + row % PANEL * 4, 4, PANEL_ROW)
            else:
                left = Matrix(a.address + row * a.stride, a.stride, 4)
            if paired:
                paired_tiles(part(out, row, first), left, panel, stop - row, count, words, scale, add)
            else:
                tiles(part(out, row, first), left, panel, stop - row, count, words, scale, add)
    scratch[0] = 0  # which keeps it alive until here
