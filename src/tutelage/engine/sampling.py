"""Turns logits into a token. Each request has its own random stream, so batching cannot change its answer."""

import math
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tutelage.backends.cpu.softmax import BLOCK, blockwise_softmax
from tutelage.errors import UserError

if TYPE_CHECKING:
    from tutelage.engine.grammar import Constraint

BROKEN = "The model's output is not finite, so its weights are damaged. Train or download it again."


@dataclass(frozen=True)
class SamplingParams:
    """As in the OpenAI API, with vLLM's additions. A temperature of 0 takes the likeliest token."""

    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0  # drops tokens under this share of the likeliest one's probability (Nguyen et al., 2024)
    repetition_penalty: float = 1.0  # on tokens of the prompt and of the answer so far (Keskar et al., 2019)
    repeat_last_n: int = -1  # how many of the latest tokens that penalty covers; -1 for all

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise UserError("temperature must be 0 or more, and top_p and min_p from 0 to 1.")
        if not (self.repetition_penalty > 0 and min(self.top_k, self.repeat_last_n) >= -1):
            raise UserError("repetition_penalty must be above 0, and top_k and repeat_last_n -1 or more.")


class Sampler:
    """Applies logit bias, penalties, the grammar, temperature, top-k, top-p and min-p, in transformers' order."""

    def __init__(self, sampling: SamplingParams, stream: int = 0, constraint: "Constraint | None" = None) -> None:
        """Samplers with one seed and different `stream` numbers are independent."""
        self._sampling, self.constraint = sampling, constraint
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, stream])
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self._context = array("q")  # the prompt and the answer, if there is a repetition penalty
        self._repeats = sampling.repetition_penalty != 1 and sampling.repeat_last_n != 0
        self.logprobs: list[float] = []  # of each token drawn, under the temperature; kept only without truncation

    def observe(self, tokens: Sequence[int]) -> None:
        """Count a prompt's tokens towards the repetition penalty."""
        if self._repeats:
            self._context.extend(tokens)

    def __call__(self, logits: np.ndarray) -> int:
        logits = self._penalized(logits)
        if self.constraint:
            logits = np.where(self.constraint.allowed(len(logits)), logits, np.float32(-np.inf))
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise UserError(BROKEN)
        if self._sampling.temperature > 1e-6:
            token = self._draw(logits, float(logits[token]))
        self._counts[token] += 1
        self.observe([token])
        if self.constraint:
            self.constraint.take(token)
        return token

    def _penalized(self, logits: np.ndarray) -> np.ndarray:
        sampling = self._sampling
        if not (sampling.logit_bias or self._repeats or sampling.frequency_penalty or sampling.presence_penalty):
            return logits
        logits = logits.copy()
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if self._repeats:
            seen, penalty = np.array(self._context[-max(0, sampling.repeat_last_n) :]), sampling.repetition_penalty
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)  # once, however often a token is listed
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        return logits

    def _draw(self, logits: np.ndarray, peak: float) -> int:
        """A token's weight is its probability over the likeliest one's. No path sorts the whole vocabulary."""
        scale, top_p, min_p = 1 / self._sampling.temperature, self._sampling.top_p, self._sampling.min_p
        totals, peaks = blockwise_softmax(logits, peak, scale)
        total = totals.sum()
        if 0 < (top_k := int(self._sampling.top_k)) < len(logits):
            tokens = _top_k(logits, peaks, top_k)
            total = np.exp((logits[tokens] - peak) * scale).sum()
        elif top_p < 1 or min_p:
            floor = max(min_p, total * (1 - top_p) / len(logits))  # lighter tokens add up to less than top-p cuts
            tokens = np.flatnonzero(logits >= peak + min(0, math.log(floor)) / scale)
            tokens = tokens[np.argsort(-logits[tokens])]
        else:  # a cumulative sum is slow, so pick a block of tokens by its total, then one token of the block
            start = BLOCK * self._pick(totals)
            token = start + self._pick(np.exp((logits[start : start + BLOCK] - peak) * scale, dtype=np.float64))
            self.logprobs.append((float(logits[token]) - peak) * scale - math.log(total))
            return token
        weights = np.exp((logits[tokens] - peak) * scale)
        weights = weights[: np.searchsorted(weights.cumsum(), top_p * total) + 1]
        return int(tokens[self._pick(weights[weights >= min_p])])

    def _pick(self, weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))


def _top_k(logits: np.ndarray, peaks: np.ndarray, k: int) -> np.ndarray:
    """The k likeliest tokens, in order. `peaks` has the highest logit of each block of tokens."""
    floor = np.partition(peaks if k <= len(peaks) else logits, -min(k, len(logits)))[-min(k, len(logits))]
    tokens = np.flatnonzero(~(logits < floor))  # at least k; NaN stays in
    return tokens[np.argsort(-logits[tokens], kind="stable")[:k]]


def log_probabilities(logits: np.ndarray, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The log-probability of `token`, and the `count` likeliest (token, log-probability) pairs, best first."""
    totals, peaks = blockwise_softmax(logits, peak := float(logits.max()))
    offset = peak + math.log(totals.sum())
    if not count:
        return float(logits[token]) - offset, []
    tokens = _top_k(logits, peaks, count)
    return float(logits[token]) - offset, [(int(each), float(logits[each]) - offset) for each in tokens]
