"""A loaded model that chats: the encoder, the engine and the stream decoder together."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tutelage.backends import BACKENDS, choose_device
from tutelage.console import Reporter
from tutelage.engine.classifier import Classification, Classifier, Probabilities
from tutelage.engine.engine import Engine, Request
from tutelage.engine.grammar import Constraint, Grammars, OutputSpec
from tutelage.engine.loading import choose_quant, load_for_serving
from tutelage.engine.ngram_draft import NgramDraft
from tutelage.engine.prepacked import prepack
from tutelage.engine.reply import Delta, Reply
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import ContextOverflow, UserError
from tutelage.formats.draft_ngrams import load_ngrams
from tutelage.formats.generation_config import load_label_temperature, load_sampling, load_structured_outputs
from tutelage.formats.hf_model import announce_text_only, check_head, load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, Source, locate
from tutelage.formats.quantized import stored_bits
from tutelage.models.multi_lora import Updates, add_adapters
from tutelage.models.quant.rounding import BITS
from tutelage.models.transformer import Transformer
from tutelage.options import LoadOptions, Thinking, is_on
from tutelage.text.calls import CallReader
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import Message, parse_messages, plain_text
from tutelage.text.quotes import MAX_QUOTED
from tutelage.text.stream import StreamDecoder

Conversation = str | list[Message]  # a string is one user turn

NO_LIMIT = -1, -2  # as llama.cpp and Ollama spell it


class LLM:
    """`chat`, `message`, `stream` and `chat_many` take `max_tokens`, `stop`, `thinking`, `continue_final_message`, and
    the fields of `SamplingParams`, whose defaults are the model's own.

    Any number of threads and unfinished streams may use it at once: each step advances every reply.
    """

    def __init__(
        self, model: Model, options: LoadOptions, reporter: Reporter, adapters: Sequence[Updates] = ()
    ) -> None:
        """`adapters` are kept beside the weights, for `with_adapter`."""
        source = locate(model)
        check_head(source, scalar=False)
        self.name, self.source, self.reporter = source.short_name, source, reporter
        self.encoder: ChatEncoder = load_encoder(source).with_thinking(is_on(options.thinking))
        if options.thinking == "on" and not self.encoder.thought_format:
            reporter.say(f"{self.name} has no way to think in its chat template, so it answers directly.")
        self.device = choose_device(options.device)
        if options.quant in BITS and not BACKENDS[self.device].serves_quantized:
            if options.device != "auto":
                raise UserError(
                    f"--quant {options.quant} runs on the CPU, or with Triton. Leave out --quant or --device."
                )
            self.device = "cpu"
        precision = "fp32" if options.quant == "none" else BACKENDS[self.device].serving_precision()
        draft = self._draft(locate(options.draft), options.quant, precision) if options.draft else None
        weights, self.quant = self._weights(source, options.quant, precision)
        cache_bytes, speculate = options.cache_mb and options.cache_mb * 2**20, options.speculation == "on"
        ids = add_adapters(weights, adapters, exact=self.quant == "none").numpy() if adapters else None
        self.engine = Engine(
            weights, cache_bytes, window=options.window, speculate=speculate, draft=draft, adapter_ids=ids
        )
        self._adapter, self._thinking = -1, is_on(options.thinking)
        self._read_decoding()
        self._live: dict[Request, Reply] = {}
        self._lock = threading.RLock()

    def with_adapter(self, index: int, source: Source, encoder: ChatEncoder) -> "LLM":
        """One of the adapters as a model of its own, on this engine. A step of either advances the replies of both."""
        view = copy(self)
        view.name, view.source, view.encoder = source.short_name, source, encoder.with_thinking(self._thinking)
        view._adapter = index
        view._read_decoding()
        for cached in "grammars", "_constraint", "classifier":
            vars(view).pop(cached, None)
        return view

    def _read_decoding(self) -> None:
        """What the model's folder says of how to choose its tokens."""
        self._defaults, self._structured = load_sampling(self.source), load_structured_outputs(self.source)
        ngrams = load_ngrams(self.source, self.engine.vocab_size)
        self._ngrams = NgramDraft(ngrams) if ngrams else None

    def _weights(self, source: Source, wanted: str, precision: str) -> tuple[Transformer, str]:
        """The model on its device, and the name of its quantization or precision."""
        backend = BACKENDS[self.device]
        exact = wanted == "auto" and not (backend.prefers_int8 or (stored_bits(source) and backend.serves_quantized))
        quant = "none" if exact else choose_quant(source, wanted)
        announce_text_only(source, self.reporter)
        weights = load_for_serving(source, quant, precision, self.reporter, calibrated=quant == "int4").to(self.device)
        if quant == "none":
            prepack(weights)
        return weights, precision if exact and precision != "fp32" else quant

    def _draft(self, source: Source, quant: str, precision: str) -> Transformer:
        check_head(source, scalar=False)
        for each in self.source, source:
            if load_config(each).recurrent:
                raise UserError(f"{each.name} has recurrent layers, which cannot undo a guess. Leave out --draft.")
        own = self.encoder.tokenizer.vocabulary()
        shared = own.items() & load_encoder(source).tokenizer.vocabulary().items()
        if len(shared) < 0.9 * len(own):  # either may have had markers added
            raise UserError(f"--draft {source.name} has another tokenizer than {self.name}. Take one of its family.")
        return self._weights(source, "auto" if stored_bits(source) else quant, precision)[0]

    @property
    def description(self) -> str:
        """What was chosen for this model and machine."""
        weights = "fp32" if self.quant == "none" else self.quant
        style = "" if self.encoder.template else "; a base model, so chats are given to it as plain transcripts"
        style += f"; thinking {'on' if self.encoder.thinks else 'off'}" if self.encoder.thought_format else ""
        view = "window" if self.engine.shifts_context else "context"
        return f"{weights} on {self.device}, a {view} of {self.engine.max_seq_len:,} tokens{style}"

    def sampling(self, repeat_penalty: float | None = None, **settings: Any) -> SamplingParams:
        """These settings, and the model's defaults for those left out or None. llama.cpp's spelling is taken too."""
        layers: tuple[dict[str, Any], ...] = self._defaults, {"repetition_penalty": repeat_penalty}, settings
        return SamplingParams(**{name: value for layer in layers for name, value in layer.items() if value is not None})

    def chat(self, conversation: Conversation, **settings: Any) -> str:
        """The answer to a conversation."""
        return "".join(self.stream(conversation, **settings))

    def message(self, conversation: Conversation, **settings: Any) -> Message:
        """The answer as an assistant message, with any thought in `reasoning_content`."""
        self.answers([reply := self._reply_to(conversation, **settings)])
        return reply.message()

    def stream(
        self, conversation: Conversation, on_thought: Callable[[str], object] | None = None, **settings: Any
    ) -> Iterator[str]:
        """The answer, in parts as it is written. Those of a thought before it go to `on_thought`."""

        def texts(reply: Reply) -> Iterator[str]:
            for delta in self._deltas([reply]):
                if delta.thought and on_thought:
                    on_thought(delta.thought)
                if delta.text:
                    yield delta.text

        return texts(self._reply_to(conversation, **settings))

    def chat_many(self, conversations: Sequence[Conversation], **settings: Any) -> list[str]:
        """Many answers, computed together, which is several times faster than one by one."""
        return self.answers([self._reply_to(conversation, **settings) for conversation in conversations])

    def complete(self, text: str, max_tokens: int = 64, **sampling: Any) -> str:
        """The continuation of a plain text, with no template around it."""
        prompt = self.encoder.without_template().opening(parse_messages([{"role": "user", "content": text}]))
        return self.answers([self.continuation(prompt, Sampler(self.sampling(**sampling)), max_tokens)])[0]

    def classify(self, conversation: Conversation) -> Probabilities:
        """A label model's probability for each of its labels, likeliest first."""
        return self.classify_many([conversation])[0]

    def classify_many(self, conversations: Sequence[Conversation]) -> list[Probabilities]:
        classification = self.classification(conversations)
        for replies in classification.rounds():
            self.answers(replies)
        return classification.probabilities()

    def classification(self, conversations: Sequence[Conversation]) -> Classification:
        """Validated, but not yet started."""
        if not self.classifier:
            reason = "thinks before it answers" if self.encoder.thinks else "was not tuned on a set of them"
            raise UserError(f"There are no probabilities of labels, since {self.name} {reason}.")
        prompts = []
        for conversation in conversations:
            self.check_size(text := self.encoder.prompt_text(_messages(conversation)))
            prompts.append(self.encoder.tokenizer.ids(text))
            self.engine.check_fits(len(prompts[-1]), self.classifier.longest)
        return Classification(self.classifier, prompts)

    def _reply_to(
        self,
        conversation: Conversation,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        thinking: Thinking | bool | None = None,
        continue_final_message: bool = False,
        **sampling: Any,
    ) -> Reply:
        encoder = self.encoder.with_thinking(is_on(thinking))
        prompt = encoder.prompt(messages := _messages(conversation), continue_final_message=continue_final_message)
        sampler, spec = Sampler(self.sampling(**sampling)), OutputSpec(thought=encoder.thought_after(messages, prompt))
        return self.reply(messages, prompt, sampler, max_tokens, stop, spec=spec, continued=continue_final_message)

    def reply(
        self,
        messages: list[Message],
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        top_logprobs: int | None = None,
        spec: OutputSpec | None = None,
        continued: bool = False,
    ) -> Reply:
        """A chat's next turn, validated but not yet started. The sampler's constraint must be compiled from `spec`.

        If it has none, it gets the model's own. `prompt` encodes `messages` and, if `continued`, the turn's start.
        """
        encoder, request = self.encoder, self._request(prompt, sampler, max_tokens, top_logprobs)
        if not (sampler.constraint or continued or (spec and spec.thought)):
            sampler.constraint = self.constraint_for(messages)
        stops = [] if spec and spec.schema is not None else [*_listed(stop), *encoder.stop_strings]
        if not (spec and spec.tools):
            return Reply(request, encoder.decoder(prompt, stops, continued=continued))
        reader = CallReader(encoder.call_format, spec.tools, [] if spec.must_call else stops)
        return Reply(request, encoder.decoder(prompt, shown=encoder.call_markers, continued=continued), reader)

    def continuation(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int,
        stop: str | Sequence[str] = (),
        top_logprobs: int | None = None,
        score_from: int | None = None,
    ) -> Reply:
        """Like `reply`, for a prompt of plain text."""
        request = self._request(prompt, sampler, max_tokens, top_logprobs, score_from)
        return Reply(request, StreamDecoder(self.encoder.tokenizer, _listed(stop)))

    def check_size(self, text: str) -> None:
        """Refuse a vast prompt before it is tokenized, which takes hundreds of bytes for each character."""
        if not self.engine.shifts_context and self.encoder.tokenizer.far_exceeds(text, self.engine.max_seq_len):
            raise ContextOverflow(
                f"The model's context is {self.engine.max_seq_len:,} tokens, but the prompt takes over twice that. "
                "Shorten it."
            )

    def _request(
        self, prompt: list[int], sampler: Sampler, limit: int | None, top: int | None, score_from: int | None = None
    ) -> Request:
        """With no `limit`, an answer may fill the context. Under a sliding window it may be one full context long."""
        engine, limit = self.engine, None if limit in NO_LIMIT else limit
        if limit is not None and limit < 1:
            raise UserError(f"max_tokens must be at least 1, or -1 for no limit, not {limit}.")
        room = engine.model.config.max_seq_len if engine.shifts_context else max(1, engine.max_seq_len - len(prompt))
        engine.check_fits(len(prompt), limit or 1, scored=bool(score_from))
        sampler.observe(prompt)
        stops = self.encoder.stop_ids
        return Request(prompt, sampler, limit or room, stops, top, score_from, self._adapter, self._ngrams)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.encoder, self.engine.vocab_size)

    def constraint_for(self, messages: list[Message]) -> Constraint | None:
        """What holds a label model to its labels, and a record model to valid JSON and to the prompt's own words."""
        if (quoting := self._structured.get("quoting")) and len(text := plain_text(messages)) <= MAX_QUOTED:
            return self.grammars.record(quoting, text)
        return self._constraint.copy() if self._structured.keys() & {"json", "choice"} else None

    def call_constraint(self, spec: OutputSpec, messages: list[Message]) -> Constraint:
        """The grammar of `spec`, in which the arguments that always quoted the prompt in training can only quote it."""
        quoting = self._structured.get("quoting_arguments", {})
        return self.grammars.compile(replace(spec, quoting=quoting, text=plain_text(messages)))

    @cached_property
    def _constraint(self) -> Constraint:
        return self.grammars.compile(
            OutputSpec(self._structured.get("json"), choices=self._structured.get("choice", ()))
        )

    @cached_property
    def classifier(self) -> Classifier | None:
        """None but for a label model that answers with no thought."""
        if self.encoder.thinks or not (labels := self._structured.get("choice")):
            return None
        next_token = partial(self.continuation, max_tokens=1)
        return Classifier(self.encoder, labels, load_label_temperature(self.source), next_token)

    def start(self, reply: Reply) -> None:
        with self._lock:
            self.engine.add(reply.request)
            self._live[reply.request] = reply

    def cancel(self, reply: Reply) -> None:
        with self._lock:
            self.engine.abort(reply.request)
            self._live.pop(reply.request, None)

    def step(self) -> list[Reply]:
        """Run one engine step. A reply is returned once for each delta that it gained."""
        with self._lock:
            replies = []
            for output in self.engine.step() if self.engine.busy else []:
                if not (reply := self._live.get(output.request)):  # a stop string came earlier in this step
                    continue
                reply.take(output)
                replies += [reply] * bool(reply.tokens)  # not for a prompt's token that was only scored
                if reply.finish:
                    self.cancel(reply)
            return replies

    def answers(self, replies: list[Reply]) -> list[str]:
        """Run the replies to their ends, beside any that other threads are reading."""
        deque(self._deltas(replies), maxlen=0)
        return [reply.text for reply in replies]

    def _deltas(self, replies: list[Reply]) -> Iterator[Delta]:
        """Start all the replies, and yield each one's deltas in turn. Closing the generator cancels them."""
        try:
            for reply in replies:
                self.start(reply)
            for reply in replies:
                delta = None
                while not (delta and delta.finish):
                    while not reply.pieces:
                        self.step()
                    delta = reply.pieces.popleft()
                    if reply.request.failure:
                        raise reply.request.failure
                    yield delta
        finally:
            for reply in replies:
                self.cancel(reply)


def _messages(conversation: Conversation) -> list[Message]:
    return parse_messages(
        [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
    )


def _listed(stop: str | Sequence[str]) -> Sequence[str]:
    return [stop] if isinstance(stop, str) else stop
