"""The engine: tokens in; tokens and log-probabilities out. Call `add`, then `step` until `busy` is false.

A runner that samples on its device is kept one step ahead: the next step is launched before the host reads the tokens
that it continues from, so the device never waits for the host.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Literal

import numpy as np

from tutelage.backends.runner import HEAD_ROWS, DeviceRunner, Runner
from tutelage.batch import Example
from tutelage.engine.cache_copies import copy_states, move_pages
from tutelage.engine.kv_cache import plan_kv_cache
from tutelage.engine.sampling import Sampler, log_probabilities
from tutelage.engine.scheduler import Scheduler, Sequence, Span
from tutelage.engine.scoring import Loglikelihood, loglikelihoods
from tutelage.engine.speculative import MAX_DRAFT_TOKENS, MAX_SPECULATIVE_ROWS, Draft, DraftModel, Proposer
from tutelage.errors import ContextOverflow, UserError
from tutelage.models.transformer import Transformer
from tutelage.packing import PAGE

Finish = Literal["stop", "length", "error"]
Place = tuple[Span, int]  # a position in a span


@dataclass(eq=False)
class Request:
    """Scores the prompt's tokens from index `score_from`, if given, and then continues it with `sampler`, if given."""

    prompt: list[int]
    sampler: Sampler | None = None
    max_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # how many alternatives come with each log-probability; None for neither
    score_from: int | None = None
    adapter: int = -1  # which of a `MultiLoRA` model's adapters, or none
    draft: Draft | None = None  # proposes its tokens, if the engine has no draft model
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
        cache_bytes: int | None = None,
        slots: int | None = None,
        step_tokens: int | None = None,
        window: int | None = None,
        speculate: bool = True,
        draft: Transformer | None = None,
        adapter_ids: np.ndarray | None = None,
    ) -> None:
        """Up to `slots` requests run together. A step takes at most `step_tokens`, so long prompts are chunked.

        The device's backend has the defaults of these sizes. With a `window`, that is the context, and a longer request
        is shifted. A model with recurrent layers does not `speculate`, since a state cannot be rolled back.
        `adapter_ids` is the buffer from which a `MultiLoRA` model reads the adapter of each row of a step.
        """
        runner, backend = _runner_for(model), model.backend
        slots, step_tokens = slots or backend.slots, step_tokens or backend.step_tokens
        cache_bytes = backend.cache_bytes() if cache_bytes is None else cache_bytes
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
        self._adapter_ids = adapter_ids
        self.vocab_size = model.config.vocab_size
        self.scheduler = Scheduler(cache, slots, self.max_seq_len, step_tokens, model.config.long_rope_after)
        self._runner: Runner = runner(model, self.scheduler)
        self._sequences: dict[Request, Sequence] = {}
        self._requests: dict[Sequence, Request] = {}
        self._proposers: dict[Sequence, Proposer] = {}
        self._drawing: list[Sequence] = []  # those whose last token is still on the device
        self._drawn: Callable[[], list[tuple[int, float]]] = list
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

    def add(self, request: Request, *, urgent: bool = False) -> None:
        """An `urgent` request starts before those that are already waiting."""
        prompt = request.prompt
        # The kernels check no bounds.
        self.check_fits(len(prompt), request.max_tokens, scored=bool(request.score_from))
        if not (prompt and 0 <= min(prompt) <= max(prompt) < self.vocab_size):
            raise ValueError("a prompt must have tokens, all of them in the model's vocabulary")
        tokens = list(prompt) if request.sampler else prompt[:-1]
        sequence = self.scheduler.truncate(Sequence(tokens, (request.score_from or len(prompt)) - 1, request.adapter))
        self._sequences[request], self._requests[sequence] = sequence, request
        self.scheduler.waiting.insert(0 if urgent else len(self.scheduler.waiting), sequence)

    def abort(self, request: Request) -> None:
        """Free a request's slot and pages. It does no harm to abort one that has finished."""
        if sequence := self._sequences.pop(request, None):
            del self._requests[sequence]
            self._proposers.pop(sequence, None)
            self.scheduler.remove(sequence)

    def step(self) -> list[Output]:
        """A request's outputs are in order. It has several where its prompt is scored, or drafts were accepted."""
        if self._drawing and self._may_speculate():  # a guess needs the text up to its last token
            return self._collect()
        spans = self._launch()
        outputs = self._collect()
        rows = self._draw(self._commit(spans))
        return outputs + [self._advance(sequence, logits) for sequence, logits in self._read(rows)]

    @property
    def refreshes(self) -> bool:
        return isinstance(self._runner, DeviceRunner)

    def refresh(self) -> None:
        """Follow the model's weights, which were changed in place. It is for an idle engine that `refreshes`."""
        assert isinstance(self._runner, DeviceRunner) and not self.busy
        self.scheduler.forget()
        self._runner.refresh()

    def _may_speculate(self) -> bool:
        rows = len(self._drawing)
        proposers = ((own, self._proposers[own]) for own in self._drawing if own in self._proposers)
        return rows < MAX_SPECULATIVE_ROWS and any(each.is_hopeful(own.tokens[:-1], rows) for own, each in proposers)

    def _propose(self, rows: int, sequence: Sequence, most: int) -> list[int]:
        if sequence not in self._proposers:
            return []
        request = self._requests[sequence]
        left = len(request.prompt) + request.max_tokens - sequence.dropped - len(sequence.tokens)
        most = min(most, left - 1, MAX_DRAFT_TOKENS)
        constraint = request.sampler.constraint if isinstance(request.sampler, Sampler) else None
        forced = constraint.forced()[:most] if constraint else []
        return max(forced, self._proposers[sequence].propose(sequence.tokens, most, rows), key=len)

    def _launch(self) -> list[Span]:
        spans = self.scheduler.plan()
        size = sum(span.stop - span.start for span in spans)
        if self._proposers and not self._drawing and size < MAX_SPECULATIVE_ROWS:
            spans = self.scheduler.extend(spans, partial(self._propose, size))
        if moves := self.scheduler.moves:
            move_pages(self.model, self._runner, moves, self.scheduler.stride, self.max_seq_len)
        if self.scheduler.copies:
            copy_states(self._runner, self.scheduler.copies)
        if self._adapter_ids is not None:
            ids = np.repeat([span.sequence.adapter for span in spans], [span.stop - span.start for span in spans])
            self._adapter_ids[: len(ids)] = ids
        self._runner.run(spans)
        return spans

    def _commit(self, spans: list[Span]) -> dict[int, Place]:
        """Note that the spans are computed, and return the step's rows whose logits are needed."""
        rows, end = {}, 0
        for span in spans:
            end += span.stop - span.start
            if span.sequence in self._requests:  # or else it ended while this step was being launched
                self.scheduler.commit(Span(span.sequence, span.start, span.stop - len(span.proposed)))
                self.draft_tokens += len(span.proposed)
                for position in range(max(span.start, span.sequence.wanted), span.stop):
                    rows[end - span.stop + position] = span, position
        return rows

    def _draw(self, rows: dict[int, Place]) -> dict[int, Place]:
        """Have the device sample the rows of which only a token is wanted, if it can. Returns the others."""
        if not isinstance(self._runner, DeviceRunner):
            return rows
        draws = {}
        for row, (span, position) in rows.items():
            sequence, request = span.sequence, self._requests[span.sequence]
            plain = request.top_logprobs is None and not span.proposed
            # A subclass may have its own use for the logits.
            if plain and type(request.sampler) is Sampler and position == sequence.wanted == len(sequence.tokens) - 1:
                with suppress(Exception):  # the host then meets the failure, and reports it
                    draws[row] = request.sampler.plan(self.vocab_size)
                    sequence.tokens.append(~len(self._drawing))
                    self._drawing.append(sequence)
        if draws:
            self._drawn = self._runner.draw(list(draws), list(draws.values()))
        return {row: place for row, place in rows.items() if row not in draws}

    def _collect(self) -> list[Output]:
        """Wait for the tokens that the device has drawn."""
        drawing, self._drawing = self._drawing, []
        drawn = zip(drawing, self._drawn(), strict=True) if drawing else []
        return [self._advance(sequence, own) for sequence, own in drawn if sequence in self._requests]

    def _read(self, rows: dict[int, Place]) -> Iterator[tuple[Sequence, np.ndarray]]:
        """The logits of these rows: after a draft token, only if it was accepted."""
        for some in batched(rows, HEAD_ROWS):
            for row, logits in zip(some, self._runner.logits(list(some)), strict=True):
                span, position = rows[row]
                if position < span.stop - len(span.proposed) or self._accept(span, position):
                    yield span.sequence, logits

    def _accept(self, span: Span, position: int) -> bool:
        """Accept the draft token at this position, if it and all before it equal what the sampler drew."""
        sequence = span.sequence
        if sequence.computed != position or sequence.tokens[position] != span.proposed[position - span.stop]:
            return False
        self.scheduler.commit(Span(sequence, position, position + 1))
        self.accepted_tokens += 1
        return True

    def _advance(self, sequence: Sequence, result: np.ndarray | tuple[int, float]) -> Output:
        """`result` is the next token's logits, or the token that the device drew with its log-probability."""
        request = self._requests[sequence]
        sequence.wanted += 1
        place, request.cached_tokens = sequence.wanted + sequence.dropped, sequence.reused or 0
        finish: Finish | None = "length" if place + 1 >= len(request.prompt) + request.max_tokens else None
        if request.sampler is None or place < len(request.prompt):
            token = request.prompt[place]
        else:
            del sequence.tokens[sequence.wanted :]  # what stood for a drawn token
            try:
                token = request.sampler.take(*result) if isinstance(result, tuple) else request.sampler(result)
            except Exception as failure:  # one bad sampler must not fail the step's other requests
                request.failure = failure
                self.abort(request)
                return Output(request, 0, "error")
            sequence.tokens.append(token)
            if token in request.stop_ids:
                finish = "stop"
            if self._speculates and sequence not in self._proposers:
                self._proposers[sequence] = Proposer(self._draft or request.draft)
        if finish:
            self.abort(request)
        if request.top_logprobs is None or isinstance(result, tuple):
            return Output(request, token, finish)
        return Output(request, token, finish, *log_probabilities(result, token, request.top_logprobs))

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
                yield from (logits for _, logits in self._read(self._commit(self._launch())))
        finally:
            self.abort(request)

    def score(self, examples: list[Example]) -> list[list[float]]:
        """The log-probability of each example's targets."""
        return [[logprob for logprob, _ in targets] for targets in self.loglikelihood(examples)]

    def loglikelihood(self, examples: list[Example]) -> list[Loglikelihood]:
        scored = [example for example in examples if example.targets]
        if head := getattr(self._runner, "head", None):  # the model also runs fast on a packed batch
            found = iter(loglikelihoods(self.model, head, scored))
        else:
            requests = (Request(e.tokens[: e.targets[-1] + 1], top_logprobs=1, score_from=e.targets[0]) for e in scored)
            found = map(_at_targets, scored, self.complete(requests))
        return [next(found) if example.targets else [] for example in examples]


def _runner_for(model: Transformer) -> type[Runner]:
    return model.backend.runner(model.head.layout)


def _at_targets(example: Example, outputs: list[Output]) -> Loglikelihood:
    wanted = (outputs[index - example.targets[0]] for index in example.targets)
    return [(output.logprob, output.token == output.alternatives[0][0]) for output in wanted]
