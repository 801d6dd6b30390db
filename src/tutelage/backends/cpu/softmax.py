"""One pass over a row of logits, for sampling and log-probabilities on the host."""

import math

import numpy as np

from tutelage.backends import self_check
from tutelage.backends.cpu.jit import entry
from tutelage.backends.cpu.simd import exp, floats_at, largest, load, maximum, splat, total
from tutelage.backends.runner import BLOCK
from tutelage.packing import LANES


@entry(error_model="numpy")
def _sweep(logits: np.ndarray, peak: float, scale: float) -> tuple[np.ndarray, np.ndarray]:
    count, x = -(-len(logits) // BLOCK), floats_at(logits.ctypes.data)
    totals, peaks = np.empty(count), np.empty(count, np.float32)
    for run in range(count):
        stop = min(len(logits), (run + 1) * BLOCK)
        sums, highest = splat(0), splat(-np.inf)
        for i in range(run * BLOCK, stop - stop % LANES, LANES):
            sums, highest = sums + exp((load(x, i) - splat(peak)) * splat(scale)), maximum(highest, load(x, i))
        totals[run], peaks[run] = total(sums), largest(highest)
        for i in range(stop - stop % LANES, stop):
            totals[run] += math.exp((x[i] - peak) * scale)
            peaks[run] = max(peaks[run], x[i])
    return totals, peaks


def blockwise_softmax(logits: np.ndarray, peak: float, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """For each block of BLOCK tokens: the sum of exp(scale * (logit - peak)), and the highest logit."""
    if "cpu" in self_check.failed:
        starts = np.arange(0, len(logits), BLOCK)
        weights = np.exp((logits - peak) * scale, dtype=np.float64)
        return np.add.reduceat(weights, starts), np.maximum.reduceat(logits, starts)
    return _sweep(np.ascontiguousarray(logits, np.float32), peak, scale)
