"""The engine: tokens in; tokens and log-probabilities out. Call `add`, then `step` until `busy` is false."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from tutelage.backends.runner import HEAD_ROWS, Runner
from tutelage.batch import Example
from tutelage.engine.cache_copies import copy_states, move_pages
from tutelage.engine.kv_cache import plan_kv_cache
from tutelage.engine.sampling import Sampler, log_probabilities
from tutelage.engine.scheduler import Scheduler, Sequence, Span
from tutelage.engine.scoring import Loglikelihood, loglikelihoods
from tutelage.engine.speculative import MAX_DRAFT_TOKENS, MAX_SPECULATIVE_ROWS, DraftModel, Proposer
from tutelage.errors import ContextOverflow, UserError
from tutelage.models.quant.rounding import Quantized
from tutelage.models.transformer import Transformer
from tutelage.packing import PAGE

Finish = Literal["stop", "length", "error"]

SLOTS = 64


@dataclass(eq=False)
class Request:
    """Scores the prompt's tokens from index `score_from`, if given, and then continues it with `sampler`, if given."""

    prompt: list[int]
    sampler: Sampler | None = None
    max_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # how many alternatives come with each log-probability; None for neither
    score_from: int | None = None
    cached_tokens: int = 0  # set by the engine: the prompt's tokens that were in the cache
    failure: Exception | None = None  # set by the engine, with an output whose finish is "error"


@dataclass(frozen=True)
class Output:
    """One token of a request. Log-probabilities are the model's own, before temperature, penalties and bias."""

    request: Request
    token: int
    finish: Finish | None = None
    logprob: float = 0.0
    alternatives: list[tuple[int, float]] = field(default_factory=list)


class Engine:
    def __init__(
        self,
        model: Transformer,
        cache_bytes: int = 2**30,
        slots: int = SLOTS,
        step_tokens: int = 256,
        window: int | None = None,
        speculate: bool = True,
        draft: Transformer | None = None,
    ) -> None:
        """Up to `slots` requests run together. A step takes at most `step_tokens`, so long prompts are chunked.

        With a `window`, that is the context, and a longer request is shifted. A model with recurrent layers
        does not `speculate`, since a state cannot be rolled back.
        """
        runner = _runner_for(model)
        itemsize = runner.cache_itemsize or model.norm.dtype.itemsize
        cache = plan_kv_cache(model.config, cache_bytes, itemsize, slots, step_tokens, slides=bool(window))
        self.max_seq_len = min(model.config.max_seq_len, cache.pages * PAGE)
        if window:
            if model.config.positions:
                raise UserError(
                    "--window moves tokens, which a model with absolute positions cannot follow. Leave it out."
                )
            if window > self.max_seq_len:
                raise UserError(
                    f"--window {window} is over what the model and --cache-mb allow, {self.max_seq_len:,} tokens."
                )
            self.max_seq_len = window - window % PAGE
        self.model, self.shifts_context = model, bool(window)
        self.vocab_size = model.config.vocab_size
        self.scheduler = Scheduler(cache, slots, self.max_seq_len, step_tokens, model.config.long_rope_after)
        self._runner: Runner = runner(model, self.scheduler)
        self._sequences: dict[Request, Sequence] = {}
        self._requests: dict[Sequence, Request] = {}
        self._proposers: dict[Sequence, Proposer] = {}
        self._speculates = speculate and not cache.states
        self._draft = None
        if draft and self._speculates:
            self._draft = DraftModel(draft, _runner_for(draft), model, self.max_seq_len)
        self.draft_tokens = self.accepted_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def check_fits(self, prompt_tokens: int, max_tokens: int, *, scored: bool = False) -> None:
        """With a window, only a prompt that is scored has to fit the context."""
        if (prompt_tokens * scored if self.shifts_context else prompt_tokens + max_tokens) > self.max_seq_len:
            raise ContextOverflow(
                f"The model's context is {self.max_seq_len:,} tokens, but the prompt takes {prompt_tokens:,} and the "
                f"answer needs {max_tokens:,}. Shorten the prompt or lower the limit on the answer."
            )

    def add(self, request: Request) -> None:
        prompt = request.prompt
        # The kernels check no bounds.
        self.check_fits(len(prompt), request.max_tokens, scored=bool(request.score_from))
        if not (prompt and 0 <= min(prompt) <= max(prompt) < self.vocab_size):
            raise ValueError("a prompt must have tokens, all of them in the model's vocabulary")
        tokens = list(prompt) if request.sampler else prompt[:-1]
        sequence = self.scheduler.truncate(Sequence(tokens, (request.score_from or len(prompt)) - 1))
        self._sequences[request], self._requests[sequence] = sequence, request
        self.scheduler.waiting.append(sequence)

    def abort(self, request: Request) -> None:
        """Free a request's slot and pages. It does no harm to abort one that has finished."""
        if sequence := self._sequences.pop(request, None):
            del self._requests[sequence]
            self._proposers.pop(sequence, None)
            self.scheduler.remove(sequence)

    def step(self) -> list[Output]:
        """A request's outputs are in order. It has several where its prompt is scored, or drafts were accepted."""
        return [self._advance(sequence, logits) for sequence, logits in self._run()]

    def _propose(self, rows: int, sequence: Sequence, most: int) -> list[int]:
        if sequence not in self._proposers:
            return []
        request = self._requests[sequence]
        left = len(request.prompt) + request.max_tokens - sequence.dropped - len(sequence.tokens)
        return self._proposers[sequence].propose(sequence.tokens, min(most, left - 1, MAX_DRAFT_TOKENS), rows)

    def _run(self) -> Iterator[tuple[Sequence, np.ndarray]]:
        """Compute a step, and yield the logits that are needed: after a draft token, only if it was accepted."""
        spans = self.scheduler.plan()
        if self._proposers and (size := sum(span.stop - span.start for span in spans)) < MAX_SPECULATIVE_ROWS:
            spans = self.scheduler.extend(spans, partial(self._propose, size))
        if moves := self.scheduler.moves:
            move_pages(self.model, self._runner, moves, self.scheduler.stride, self.max_seq_len)
        if self.scheduler.copies:
            copy_states(self._runner, self.scheduler.copies)
        self._runner.run(spans)
        rows: list[int] = []
        places: list[tuple[Span, int]] = []
        end = 0
        for span in spans:
            self.scheduler.commit(Span(span.sequence, span.start, span.stop - len(span.proposed)))
            self.draft_tokens += len(span.proposed)
            end += span.stop - span.start
            wanted = range(max(span.start, span.sequence.wanted), span.stop)
            rows += range(end - len(wanted), end)
            places += [(span, position) for position in wanted]
        for first in range(0, len(rows), HEAD_ROWS):
            logits = self._runner.logits(rows[first : first + HEAD_ROWS])
            for (span, position), own in zip(places[first : first + HEAD_ROWS], logits, strict=True):
                if position < span.stop - len(span.proposed) or self._accept(span, position):
                    yield span.sequence, own

    def _accept(self, span: Span, position: int) -> bool:
        """Accept the draft token at this position, if it and all before it equal what the sampler drew."""
        sequence = span.sequence
        if sequence.computed != position or sequence.tokens[position] != span.proposed[position - span.stop]:
            return False
        self.scheduler.commit(Span(sequence, position, position + 1))
        self.accepted_tokens += 1
        return True

    def _advance(self, sequence: Sequence, logits: np.ndarray) -> Output:
        request = self._requests[sequence]
        sequence.wanted += 1
        place, request.cached_tokens = sequence.wanted + sequence.dropped, sequence.reused or 0
        finish: Finish | None = "length" if place + 1 >= len(request.prompt) + request.max_tokens else None
        if request.sampler is None or place < len(request.prompt):
            token = request.prompt[place]
        else:
            try:
                token = request.sampler(logits)
            except Exception as failure:  # one bad sampler must not fail the step's other requests
                request.failure = failure
                self.abort(request)
                return Output(request, 0, "error")
            sequence.tokens.append(token)
            if token in request.stop_ids:
                finish = "stop"
            if self._speculates and sequence not in self._proposers:
                self._proposers[sequence] = Proposer(self._draft)
        if finish:
            self.abort(request)
        if request.top_logprobs is None:
            return Output(request, token, finish)
        return Output(request, token, finish, *log_probabilities(logits, token, request.top_logprobs))

    def complete(self, requests: Iterable[Request]) -> list[list[Output]]:
        """Run requests to their ends on an idle engine, and return each one's outputs."""
        outputs: dict[Request, list[Output]] = {request: [] for request in requests}
        for request in outputs:
            self.add(request)
        while self.busy:
            for output in self.step():
                outputs[output.request].append(output)
        return list(outputs.values())

    def logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        """The logits after each token, on an idle engine. Each array is valid until the next is asked for."""
        self.add(request := Request([*tokens, 0], score_from=1))
        try:
            while self._sequences[request].computed < len(tokens):
                yield from (logits for _, logits in self._run())
        finally:
            self.abort(request)

    def score(self, examples: list[Example]) -> list[list[float]]:
        """The log-probability of each example's targets."""
        return [[logprob for logprob, _ in targets] for targets in self.loglikelihood(examples)]

    def loglikelihood(self, examples: list[Example]) -> list[Loglikelihood]:
        scored = [example for example in examples if example.targets]
        if head := getattr(self._runner, "head", None):  # the runner is torch's, so the model can run on a packed batch
            found = iter(loglikelihoods(self.model, head, scored))
        else:
            requests = (Request(e.tokens[: e.targets[-1] + 1], top_logprobs=1, score_from=e.targets[0]) for e in scored)
            found = map(_at_targets, scored, self.complete(requests))
        return [next(found) if example.targets else [] for example in examples]


def _runner_for(model: Transformer) -> type[Runner]:
    return model.backend.runner(quantized=isinstance(model.head, Quantized))


def _at_targets(example: Example, outputs: list[Output]) -> Loglikelihood:
    wanted = (outputs[index - example.targets[0]] for index in example.targets)
    return [(output.logprob, output.token == output.alternatives[0][0]) for output in wanted]
