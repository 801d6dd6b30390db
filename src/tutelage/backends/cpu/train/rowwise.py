"""RMSNorm, RoPE and GLU, forward and backward. Each makes one pass over a row, and computes in fp32."""

import numpy as np

from tutelage.backends.cpu.simd import Vector, exp, floats_at, fma, inlined, kernel, splat, total
from tutelage.backends.cpu.train.matrix import Matrix, at, read, write
from tutelage.packing import LANES


@kernel
def rms_norm(m: tuple[Matrix, ...], width: int, eps: float, items: range) -> None:
    x, weight, y, unit, scales = m[:5]
    for row in items:
        squares = splat(0)
        for column in range(0, width, LANES):
            squares = fma(read(x, row, column), read(x, row, column), squares)
        scale = np.float32(1 / np.sqrt(total(squares) / width + eps))
        floats_at(at(scales, row, 0))[0] = scale
        for column in range(0, width, LANES):
            scaled = read(x, row, column) * splat(scale)
            write(y, row, column, scaled * read(weight, 0, column))
            if unit.address:
                write(unit, row, column, scaled)


@kernel
def rms_norm_backward(m: tuple[Matrix, ...], width: int, items: range) -> None:
    grad_x, weight, grad_y, unit, scales = m[:5]
    for row in items:
        sums = splat(0)
        for column in range(0, width, LANES):
            sums = fma(read(grad_y, row, column) * read(weight, 0, column), read(unit, row, column), sums)
        projection, scale = splat(total(sums) / np.float32(width)), splat(floats_at(at(scales, row, 0))[0])
        for column in range(0, width, LANES):
            slope = read(grad_y, row, column) * read(weight, 0, column)
            write(grad_x, row, column, (slope - read(unit, row, column) * projection) * scale)


@kernel
def rope(m: tuple[Matrix, ...], sizes: np.ndarray, direction: float, items: range) -> None:
    x, sincos, y = m[:3]
    heads, width, half = sizes[:3]
    for row in items:
        for start in range(0, heads * width, width):
            for pair in range(0, half, LANES):
                sin, cos = read(sincos, row, pair) * splat(direction), read(sincos, row, half + pair)
                first, second = read(x, row, start + pair), read(x, row, start + half + pair)
                write(y, row, start + pair, first * cos - second * sin)
                write(y, row, start + half + pair, second * cos + first * sin)
            for column in range(start + 2 * half, start + width, LANES):
                write(y, row, column, read(x, row, column))


@inlined
def _activation(x: Vector, gelu: int) -> tuple[Vector, Vector]:
    """f(x) and f'(x), for f(x) = x sigmoid(a x + b x^3). That covers SiLU and GELU's tanh approximation."""
    a, b = (splat(1.5957691216), splat(0.0713548163)) if gelu else (splat(1), splat(0))
    bend = b * x * x
    share = splat(1) / (splat(1) + exp(splat(0) - x * (a + bend)))
    return x * share, fma(x * share * (splat(1) - share), fma(splat(3), bend, a), share)


@kernel
def glu(m: tuple[Matrix, ...], width: int, gelu: int, items: range) -> None:
    x, up, y = m[:3]
    for row in items:
        for column in range(0, width, LANES):
            write(y, row, column, _activation(read(x, row, column), gelu)[0] * read(up, row, column))


@kernel
def glu_backward(m: tuple[Matrix, ...], width: int, gelu: int, items: range) -> None:
    x, up, grad_y, grad_x, grad_up = m[:5]
    for row in items:
        for column in range(0, width, LANES):
            (value, slope), grad = _activation(read(x, row, column), gelu), read(grad_y, row, column)
            write(grad_x, row, column, grad * slope * read(up, row, column))
            write(grad_up, row, column, grad * value)
