"""Turns logits into a token. Each request has its own random stream, so its neighbours cannot change its answer."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tutelage.errors import UserError
from tutelage.kernels.cpu.softmax import RUN, by_runs

if TYPE_CHECKING:
    from tutelage.engine.grammar import Constraint

BROKEN = "The model's output is not finite, so its weights are damaged. Train or download it again."


@dataclass(frozen=True)
class Sampling:
    """As in the OpenAI API. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 <= self.top_p <= 1):
            raise UserError("temperature must be 0 or more, and top_p from 0 to 1.")


class Sampler:
    def __init__(self, sampling: Sampling, stream: int = 0, constraint: "Constraint | None" = None) -> None:
        """Samplers with one seed and different `stream` numbers are independent."""
        self._sampling, self._constraint = sampling, constraint
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, stream])
        self._counts: Counter[int] = Counter()
        self.logprobs: list[float] = []  # of each token drawn, under the temperature; kept only where top_p is 1

    def __call__(self, logits: np.ndarray) -> int:
        sampling = self._sampling
        if sampling.logit_bias or sampling.frequency_penalty or sampling.presence_penalty:
            logits = logits.copy()
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if self._constraint:
            logits = np.where(self._constraint.allowed(len(logits)), logits, np.float32(-np.inf))
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise UserError(BROKEN)
        if sampling.temperature > 1e-6:
            token = self._draw(logits, float(logits[token]))
        self._counts[token] += 1
        if self._constraint:
            self._constraint.take(token)
        return token

    def _draw(self, logits: np.ndarray, peak: float) -> int:
        scale, top_p = 1 / self._sampling.temperature, self._sampling.top_p
        runs = by_runs(logits, peak, scale)[0]
        total = runs.sum()
        if top_p < 1:
            # No sort of the whole vocabulary: tokens under this floor cannot add up to the share that is cut.
            tokens = np.flatnonzero(logits >= peak + min(0, math.log(total * (1 - top_p) / len(logits))) / scale)
            tokens = tokens[np.argsort(-logits[tokens])]
            weights = np.exp((logits[tokens] - peak) * scale)
            return int(tokens[self._pick(weights[: np.searchsorted(weights.cumsum(), top_p * total) + 1])])
        # A running sum is slow, so pick a run of tokens by its total, then one token of the run.
        start = RUN * self._pick(runs)
        token = start + self._pick(np.exp((logits[start : start + RUN] - peak) * scale, dtype=np.float64))
        self.logprobs.append((float(logits[token]) - peak) * scale - math.log(total))
        return token

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))


def log_probabilities(logits: np.ndarray, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """That of a token, and the `count` likeliest tokens with theirs, in order."""
    runs, peaks = by_runs(logits, peak := float(logits.max()))
    offset = peak + math.log(runs.sum())
    if not count:
        return float(logits[token]) - offset, []
    floor = np.sort(peaks)[-count] if count <= len(peaks) else -np.inf  # which at least `count` tokens reach
    tokens = np.flatnonzero(~(logits < floor))
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
    return float(logits[token]) - offset, [(int(each), float(logits[each]) - offset) for each in tokens]
