"""POST /v1/completions. The prompt is raw model input: it gets no chat template, and may hold special tokens."""

import codecs
import statistics
from typing import Any, NamedTuple

from pydantic import Field

from tutelage.engine.engine import Output
from tutelage.engine.llm import LLM
from tutelage.engine.reply import Delta, Reply
from tutelage.engine.sampling import Sampler
from tutelage.errors import UserError
from tutelage.server.body import BOOKKEEPING, OTHER_SAMPLERS, GenerationRequest
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Exchange, Json, event

MAX_CHOICES = 256  # prompts times n


class CompletionRequest(GenerationRequest):
    ignored = BOOKKEEPING
    unsupported = OTHER_SAMPLERS | {"suffix": [""]}
    aliases = GenerationRequest.aliases | {"n_predict": "max_tokens", "num_predict": "max_tokens"}

    prompt: Any
    max_tokens: int = Field(16, ge=-2)  # a negative one is no limit
    n: int = Field(1, ge=1, le=128)
    best_of: int = Field(0, ge=0, le=20)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


class _Prompt(NamedTuple):
    text: str
    tokens: list[int]
    added: int  # tokens before the text, such as BOS


class _Token(NamedTuple):
    id: int
    output: Output | None  # None for a prompt's first token, which nothing predicts


class _TextOffsets:
    """The character offset of each token in one choice's text, for `text_offset`."""

    def __init__(self, start: int) -> None:
        self.started, self._count = False, start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def offset_of(self, raw: bytes) -> int:
        offset = self._count
        self._count += len(self._utf8.decode(raw))
        return offset


class Completion(Exchange):
    chunk_kind = "text_completion"

    def __init__(self, llm: LLM, request: CompletionRequest) -> None:
        if request.best_of > 1 and (request.stream or request.best_of < request.n):
            raise ApiError(400, "best_of must be at least n, and cannot be streamed.", "best_of")
        self._request, self._best_of = request, max(request.n, request.best_of)
        sampling, limit = request.sampling(llm), request.max_tokens or 1  # for 0, the one token is not shown
        top = request.logprobs if self._best_of == request.n else request.logprobs or 0
        score_from = 1 if request.echo and request.logprobs is not None else None
        with as_bad_request("prompt"):
            given = _listed(request.prompt)
            if len(given) * self._best_of > MAX_CHOICES:
                raise UserError(f"A request may have {MAX_CHOICES} choices over all its prompts.")
            self._prompts = [_encoded(llm, prompt) for prompt in given]
            replies = [
                llm.continuation(prompt.tokens, Sampler(sampling, choice), limit, request.stop, top, score_from)
                for prompt in self._prompts
                for choice in range(self._best_of)
            ]
        starts = [0 if request.echo else len(prompt.text) for prompt in self._prompts]
        self._offsets = [_TextOffsets(start) for start in starts for _ in range(self._best_of)]
        super().__init__("cmpl-", llm, request, replies)

    def whole(self) -> Json:
        kept = []
        for first in range(0, len(self.replies), self._best_of):
            candidates = list(range(first, first + self._best_of))
            if self._best_of > self._request.n:
                candidates.sort(key=lambda index: -_mean_logprob(self.replies[index]))
            kept += candidates[: self._request.n]
        choices = [self._choice(index, list(self.replies[index].pieces)) | {"index": i} for i, index in enumerate(kept)]
        return self.head(self.chunk_kind) | {"choices": choices, "usage": self.usage()}

    def chunk(self, index: int, delta: Delta) -> str:
        return event(self.chunk_head | {"choices": [self._choice(index, [delta])]})

    def completion_tokens(self) -> int:
        return super().completion_tokens() if self._request.max_tokens else 0

    def _choice(self, index: int, deltas: list[Delta]) -> Json:
        request, prompt, offsets = self._request, self._prompts[index // self._best_of], self._offsets[index]
        text, tokens = "", []
        if request.echo and not offsets.started:
            outputs = [None, *self.replies[index].scored]
            text, tokens = prompt.text, list(map(_Token, prompt.tokens, outputs))[prompt.added :]
        offsets.started, finish = True, deltas[-1].finish if request.max_tokens else "length"
        if request.max_tokens:
            text += "".join(delta.text for delta in deltas)
            tokens += [_Token(delta.output.token, delta.output) for delta in deltas if delta.output.finish != "stop"]
        logprobs = None if request.logprobs is None else self._logprobs(tokens, offsets)
        return {"text": text, "index": index, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, tokens: list[_Token], offsets: _TextOffsets) -> Json:
        own = [self.token(token, output.logprob if output else 0) for token, output in tokens]
        tops = [
            output and {top["token"]: top["logprob"] for top in [*(self.token(*p) for p in output.alternatives), entry]}
            for (_, output), entry in zip(tokens, own, strict=True)
        ]
        return {
            "tokens": [entry["token"] for entry in own],
            "token_logprobs": [output and entry["logprob"] for (_, output), entry in zip(tokens, own, strict=True)],
            "top_logprobs": tops,
            "text_offset": [offsets.offset_of(bytes(entry["bytes"])) for entry in own],
        }


def _mean_logprob(reply: Reply) -> float:
    return statistics.fmean(delta.output.logprob for delta in reply.pieces)


def _listed(prompt: object) -> list[object]:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def _encoded(llm: LLM, prompt: object) -> _Prompt:
    size = llm.engine.vocab_size
    if isinstance(prompt, str):
        llm.check_size(prompt)
        start, tokens = llm.encoder.raw(prompt)
        return _Prompt(prompt, start + tokens, len(start))
    if isinstance(prompt, list) and prompt and all(type(token) is int and 0 <= token < size for token in prompt):
        return _Prompt(llm.encoder.tokenizer.decode(prompt), prompt, 0)
    raise UserError(f"A prompt is text, or a list of token ids from 0 to {size - 1}.")
