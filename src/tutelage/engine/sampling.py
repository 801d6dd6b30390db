"""Turns logits into a token. Each request has its own random stream, so batching cannot change its answer."""

import math
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tutelage.backends.cpu.softmax import blockwise_softmax
from tutelage.backends.runner import BLOCK, Draw, Edit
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
        self._draws_from_all = False
        self.logprobs: list[float] = []  # of each token drawn, under the temperature; kept only without truncation

    def observe(self, tokens: Sequence[int]) -> None:
        """Count a prompt's tokens towards the repetition penalty."""
        if self._repeats:
            self._context.extend(tokens)

    def __call__(self, logits: np.ndarray) -> int:
        return self.take(*draw_token(logits, self.plan(len(logits))))

    def plan(self, vocab_size: int) -> Draw:
        """How the next token is to be drawn. `take` must follow."""
        sampling, repetition, frequency = self._sampling, None, None
        bias = _edit(sampling.logit_bias) if sampling.logit_bias else None
        if self._repeats:
            seen = np.array(self._context[-max(0, sampling.repeat_last_n) :])
            repetition = Edit(seen, np.full(len(seen), sampling.repetition_penalty, np.float32))
        if sampling.frequency_penalty or sampling.presence_penalty:
            tokens, counts = _edit(self._counts)
            frequency = Edit(tokens, -counts * sampling.frequency_penalty - sampling.presence_penalty)
        allowed = self.constraint.bitmask(vocab_size) if self.constraint else None
        top_k, samples = int(sampling.top_k) * (0 < sampling.top_k < vocab_size), sampling.temperature > 1e-6
        self._draws_from_all = samples and not (top_k or sampling.top_p < 1 or sampling.min_p)
        scale, random = (
            1 / sampling.temperature if samples else 1.0,
            self._random.random(samples + self._draws_from_all),
        )
        return Draw(bias, repetition, frequency, allowed, scale, top_k, sampling.top_p, sampling.min_p, tuple(random))

    def take(self, token: int, logprob: float) -> int:
        """Accept the token that was drawn. Its `logprob` is NaN if the logits were not finite."""
        if math.isnan(logprob):
            raise UserError(BROKEN)
        if self._draws_from_all:
            self.logprobs.append(logprob)
        self._counts[token] += 1
        self.observe([token])
        if self.constraint:
            self.constraint.take(token)
        return token


def _edit(amounts: Mapping[int, float]) -> Edit:
    return Edit(np.fromiter(amounts, np.int64), np.fromiter(amounts.values(), np.float32))


def draw_token(logits: np.ndarray, draw: Draw) -> tuple[int, float]:
    """A token, and its log-probability if it is drawn from all. No path sorts the whole vocabulary."""
    logits = _edited(logits, draw)
    token = int(logits.argmax())
    if not math.isfinite(peak := float(logits[token])):
        return token, math.nan
    if not draw.random:
        return token, 0.0

    def weights_of(tokens: np.ndarray | slice, dtype: type = np.float32) -> np.ndarray:
        """A token's weight is its probability over the likeliest one's."""
        return np.exp((logits[tokens] - peak) * draw.scale, dtype=dtype)

    totals, peaks = blockwise_softmax(logits, peak, draw.scale)
    total = totals.sum()
    if len(draw.random) == 2:  # a cumulative sum over all tokens would be slow
        start = BLOCK * _pick(totals, draw.random[0])
        token = start + _pick(weights_of(slice(start, start + BLOCK), np.float64), draw.random[1])
        return token, (float(logits[token]) - peak) * draw.scale - math.log(total)
    if draw.top_k:
        total = weights_of(tokens := _top_k(logits, peaks, draw.top_k)).sum()
    else:
        floor = max(draw.min_p, total * (1 - draw.top_p) / len(logits))  # lighter tokens sum to less than top-p cuts
        tokens = np.flatnonzero(logits >= peak + min(0, math.log(floor)) / draw.scale)
        tokens = tokens[np.argsort(-logits[tokens])]
    weights = weights_of(tokens)
    weights = weights[: np.searchsorted(weights.cumsum(), draw.top_p * total) + 1]
    return int(tokens[_pick(weights[weights >= draw.min_p], draw.random[0])]), 0.0


def _edited(logits: np.ndarray, draw: Draw) -> np.ndarray:
    logits = logits.copy() if draw.bias or draw.repetition or draw.frequency else logits
    if edit := draw.bias:
        logits[edit.tokens] += edit.amounts
    if edit := draw.repetition:
        logits[edit.tokens] *= np.where(logits[edit.tokens] < 0, edit.amounts, 1 / edit.amounts)
    if edit := draw.frequency:
        logits[edit.tokens] += edit.amounts
    if draw.allowed is None:
        return logits
    allowed = np.unpackbits(draw.allowed, count=len(logits), bitorder="little").view(bool)
    return np.where(allowed, logits, np.float32(-np.inf))


def _pick(weights: np.ndarray, random: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(random * sums[-1], side="right"))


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
