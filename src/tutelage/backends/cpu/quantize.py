"""`ops.quantize_into` in one pass. A server quantizes all its weights as it starts, and RL after every step."""

import numpy as np

from tutelage.backends.cpu.jit import entry
from tutelage.backends.cpu.simd import (
    Vector,
    bytes_at,
    extreme,
    floats_at,
    halves_at,
    inlined,
    ints_at,
    load,
    load_weights,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    to_half,
)
from tutelage.packing import GROUP, LANES

NAN, NIBBLES, EIGHTS = 0x7E00, 0x0F0F0F0F, 0x08080808


@inlined
def _group(address: int, itemsize: int) -> tuple[Vector, Vector]:
    return load_weights(address, 0, itemsize), load_weights(address, LANES, itemsize)


@entry(nogil=True, error_model="numpy")
def quantize_into(weight: int, itemsize: int, peak: int, values: np.ndarray, scales: np.ndarray) -> None:
    """`weight` is the address of float32 or bfloat16, in whole blocks and groups. It fills a `QuantizedWeight`."""
    blocks, groups, bits = values.shape[:3]
    top, scratch = 2 ** (bits - 1) - 1, np.empty((1 + LANES, LANES), np.float32)
    highest, lowest, stride = splat(top), splat(-max(top, abs(peak))), itemsize * groups * GROUP
    steps, rows = floats_at(scratch.ctypes.data), scratch.ctypes.data + 4 * LANES
    for at in range(blocks * groups):
        block, group = divmod(at, groups)
        x, words = weight + block * LANES * stride + itemsize * group * GROUP, ints_at(rows)
        own, out = halves_at(scales.ctypes.data + 2 * at * LANES), ints_at(values.ctypes.data + at * bits * 64)
        for lane in range(LANES):
            one, two = _group(x + lane * stride, itemsize)
            step = extreme(one, two) / np.float32(peak)
            own[lane] = to_half(step) if abs(step) < 65520 else NAN  # an inf or NaN must stay visible
        store(steps, 0, load(own, 0))
        for lane in range(LANES):
            divisor, (one, two) = splat(steps[lane] or np.float32(1)), _group(x + lane * stride, itemsize)
            store(bytes_at(rows), lane * GROUP, minimum(maximum(nearest(one / divisor), lowest), highest))
            store(bytes_at(rows), lane * GROUP + LANES, minimum(maximum(nearest(two / divisor), lowest), highest))
        for i in range(bits):
            for lane in range(LANES):
                if bits == 8:
                    out[i * LANES + lane] = words[8 * lane + i]
                else:
                    low, high = words[8 * lane + 2 * i] & NIBBLES, words[8 * lane + 2 * i + 1] & NIBBLES
                    out[i * LANES + lane] = low ^ EIGHTS | (high ^ EIGHTS) << 4
    scratch[0, 0] = 0  # Numba frees an array after its last mention
