"""The one chat encoder. Training, evaluation and serving all get their ids here, so they cannot disagree."""

import math
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from tutelage.batch import Example
from tutelage.errors import UserError
from tutelage.text.messages import Message, Tool, plain_text
from tutelage.text.probes import PROBE, QUESTION
from tutelage.text.renderer import Renderer
from tutelage.text.stream import StreamDecoder
from tutelage.text.template import CHATML, CHATML_MARKERS, TRANSCRIPT
from tutelage.text.thoughts import THOUGHT_TOKENS, Thought, ThoughtReader, separated, with_thought
from tutelage.text.tokenizer import Tokenizer

_TAIL = 32  # tokens: enough to hold a thought's marker, if the prompt ends with one


class ChatEncoder:
    """`template` is None for a base model. `declared_stops` are the end tokens that the model's files name."""

    def __init__(self, tokenizer: Tokenizer, template: str | None, declared_stops: Iterable[int]) -> None:
        self.tokenizer, self.template = tokenizer, template
        self._eos: str = tokenizer.settings["eos_token"]
        self._declared_stops = {*declared_stops, tokenizer.added[self._eos]}
        self._renderer = renderer = Renderer(tokenizer, template or self._with_bos(TRANSCRIPT), self._declared_stops)
        self._guard, self._by_thinking = renderer.guard, dict[bool, ChatEncoder]()
        self.call_format, self.call_markers = renderer.tool_use.form, renderer.call_markers
        self.thought_format = renderer.thought_format  # None for a model that cannot think
        # Whether the template or tokenizer puts a space before an answer. The model writes it with its first word.
        self.spaces_answers = tokenizer.decode(tokenizer.ids(renderer.before_answer + "a")).endswith(" a")
        self.stop_ids = frozenset(
            self._declared_stops | {tokenizer.added[s] for s in renderer.stops & {*tokenizer.added}}
        )

    def _with_bos(self, source: str) -> str:
        """One of our templates, starting with BOS if this tokenizer starts documents with it."""
        start = self.tokenizer.encode("a", with_start=True).tokens[0] == self.tokenizer.settings.get("bos_token")
        return source.replace("{{ bos }}", "{{ bos_token }}" if start else "")

    def for_training(self, conversations: bool, system: str | None) -> "ChatEncoder":
        """The encoder that a tuned model will have: a base model gets ChatML, and `system` goes into the template."""
        if self.template is not None or not (conversations or system):
            return self.with_system(system)
        tokenizer = self.tokenizer.with_special(CHATML_MARKERS, eos_token=CHATML_MARKERS[1])
        return ChatEncoder(tokenizer, self._with_bos(CHATML), self._declared_stops).with_system(system)

    def with_system(self, system: str | None) -> "ChatEncoder":
        """An encoder whose template holds a default system prompt."""
        if system is None:
            return self
        if self._guard(system) != system:
            raise UserError("--system holds one of the model's template markers, which would forge a turn. Remove it.")
        tuned = replace(self._renderer.tuned, system=system)
        tuned = tuned if self._renderer.takes_system else replace(tuned, system_as_user=True)
        return ChatEncoder(self.tokenizer, tuned.source(), self._declared_stops)

    def with_thinking(self, thinking: bool | None) -> "ChatEncoder":
        """An encoder whose template thinks, or does not, by default. A model that cannot think stays as it is."""
        if thinking is None or not self.thought_format:
            return self
        if thinking not in self._by_thinking:
            tuned = replace(self._renderer.tuned, thinking=thinking, switch=self.thought_format.switch)
            self._by_thinking[thinking] = ChatEncoder(self.tokenizer, tuned.source(), self._declared_stops)
        return self._by_thinking[thinking]

    @cached_property
    def thinks(self) -> bool:
        """Whether the model thinks before it answers, unless it is told otherwise."""
        return self._renderer.thinks([])

    def with_thinking_budget(self, tokens: int) -> int:
        """Raises a default token limit so that it covers the thought as well as the answer."""
        return tokens + THOUGHT_TOKENS * self.thinks

    @cached_property
    def thought_tokens(self) -> tuple[int, int] | None:
        """The ids that start and end a thought, if its markers are single tokens."""
        form, added = self.thought_format, self.tokenizer.added
        return (added[form.start], added[form.end]) if form and form.start in added and form.end in added else None

    def thought_after(self, messages: list[Message], prompt: list[int]) -> Thought | None:
        """Whether the reply starts inside a thought, may start one, or (None) has none. `prompt` encodes `messages`."""
        if not (self.thought_format and self._renderer.thinks(messages)):
            return None
        return "opened" if self.thought_format.is_opened(self.tokenizer.decode(prompt[-_TAIL:])) else "optional"

    def decoder(
        self, prompt: list[int], stops: Sequence[str] = (), shown: Collection[str] = (), *, continued: bool = False
    ) -> StreamDecoder:
        """Decodes the reply to a prompt. A thought is kept out of the answer even where none was asked for.

        A `continued` reply starts in mid-answer: it has no thought, and its leading space is a part of the text.
        """
        if continued:
            return StreamDecoder(self.tokenizer, stops, spaced=False, shown=shown)
        form, thoughts = self.thought_format, None
        if form and not form.is_closed(tail := self.tokenizer.decode(prompt[-_TAIL:])):
            thoughts = ThoughtReader(form, opened=form.is_opened(tail), by_token=bool(self.thought_tokens))
        return StreamDecoder(self.tokenizer, stops, spaced=self.spaces_answers, shown=shown, thoughts=thoughts)

    @property
    def markers(self) -> list[int]:
        """The special tokens that the template writes, except BOS, which the model knows from plain documents."""
        text = self._renderer.render([QUESTION, {"role": "assistant", "content": "Hi"}])
        written = {self.tokenizer.special[marker] for marker in self._renderer.special.findall(text)}
        return sorted(written - set(self.tokenizer.encode("", with_start=True).ids))

    @property
    def has_turn_end_token(self) -> bool:
        """Whether the model's files name the end of a turn as a stop. If not, the model has never chatted."""
        return self.tokenizer.added[self._renderer.turn_end or self._eos] in self._declared_stops

    @property
    def stop_strings(self) -> list[str]:
        """A base model has no token for the end of its turn, and goes on to write the user's."""
        return [] if self._renderer.turn_end else ["\nUser:"]

    def prompt(
        self, messages: list[Message], tools: list[Tool] | None = None, *, continue_final_message: bool = False
    ) -> list[int]:
        """The ids that ask for the next assistant turn, or for the rest of the last one."""
        return self.tokenizer.ids(self.prompt_text(messages, tools, continue_final_message=continue_final_message))

    def prompt_text(
        self, messages: list[Message], tools: list[Tool] | None = None, *, continue_final_message: bool = False
    ) -> str:
        if not continue_final_message:
            return self._renderer.render(*self._renderer.prepare(messages, tools, ask=True), ask=True)
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise UserError("only an assistant message with no tool calls can be continued")
        # As in transformers, the text is cut at a tag. The tag's own space shows whether the template trims content.
        tagged = last | {"content": f"{last['content']}{PROBE} "}
        text, _, rest = self._renderer.render(*self._renderer.prepare([*earlier, tagged], tools)).rpartition(PROBE)
        return text if rest.startswith(" ") else text.rstrip(None if last["content"].strip() else " ")

    def after_calls(
        self, messages: list[Message], results: list[Message], tools: list[Tool] | None, end: int
    ) -> list[int]:
        """The ids that give the results of a turn's calls, and ask for the next turn.

        That turn is the last of `messages`. The model ended it with the token `end`; if the template would have
        another there, the ids start with that.
        """
        tokens = self.tokenizer.ids(self._renderer.after_calls(messages, results, tools))
        return tokens[tokens[0] == end :]

    def examples(
        self, messages: list[Message], tools: list[Tool] | None = None, *, skips: bool = True, limit: float = math.inf
    ) -> list[Example]:
        """The targets are each assistant turn's thought, text and end token, unless its weight is 0.

        Each turn follows the prompt that serving gives it. Some templates rewrite earlier turns, to drop their thoughts
        or to move the tools, so a new example starts wherever a prompt does not continue the example before it.
        A turn with no thought teaches the model to skip thinking. If `skips` is false, the empty thought is no target.
        Of the turns that start beyond `limit` tokens, only enough are encoded to show that there are some.
        """
        messages, tools = self._renderer.prepare(messages, tools)
        turns = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
        if not self._renderer.by_turns and (whole := self._as_one_example(messages, tools, turns)):
            return [whole]
        return self._turn_by_turn(messages, tools, turns, skips, limit)

    def example(self, messages: list[Message], tools: list[Tool] | None = None) -> Example:
        """The last of `examples`, which holds the last trained turn."""
        return self.examples(messages, tools)[-1]

    def _turn_by_turn(
        self, messages: list[Message], tools: list[Tool] | None, turns: list[int], skips: bool, limit: float
    ) -> list[Example]:
        examples: list[Example] = []
        asked = [at for at, message in enumerate(messages) if message["role"] == "user"]
        beyond = None  # the round of the last turn that started beyond the limit
        for at in turns:
            if (round_ := bisect_right(asked, at)) == beyond or not at or (asked and not round_):  # skips a greeting
                continue
            turn = self._renderer.turn(messages[:at], messages[at], tools)
            prompt = self.tokenizer.ids(turn.prompt)
            tokens = self._extended(prompt, turn.prompt, turn.thought + turn.answer)
            taught = skips or "reasoning_content" in messages[at]
            start = len(prompt if taught else self._extended(prompt, turn.prompt, turn.thought))
            goes_on = examples and prompt[: len(examples[-1].tokens)] == examples[-1].tokens
            earlier = examples.pop().targets if goes_on else []
            examples.append(Example(tokens, [*earlier, *range(min(start, len(tokens) - 1), len(tokens))]))
            if len(prompt) >= limit:  # the next round's prompt may be shorter, once this one's thoughts are dropped
                if messages[at - 1]["role"] == "user":
                    break
                beyond = round_
        if not examples:
            raise UserError("no assistant turn answers the user")
        return examples

    def _as_one_example(self, messages: list[Message], tools: list[Tool] | None, turns: list[int]) -> Example | None:
        text = self._renderer.render(messages, tools)
        if (spans := self._renderer.answer_spans(text, messages, tools, turns)) is None:
            return None
        encoding = self.tokenizer.encode(text)

        def end_of(token: int) -> int:
            """A token's end offset. For a token with `rstrip`, that is past the whitespace after it."""
            return (encoding.token_to_chars(token) or (0, 0))[1]

        targets: list[int] = []
        for start, stop in spans:
            first, last = (bisect_right(range(len(encoding)), at, key=end_of) for at in (start, stop - 1))
            targets += range(max(1, first), last + 1)
        return Example(encoding.ids, targets)

    def _extended(self, prompt: list[int], text: str, more: str) -> list[int]:
        """The ids of `text + more`, starting with `prompt` (the ids of `text`) even if a token would span the join."""
        joined = self.tokenizer.ids(text + more)
        return joined if joined[: len(prompt)] == prompt else prompt + self.tokenizer.ids(more)

    def document(self, text: str) -> list[int]:
        """Plain text, and then the end token."""
        tokens = self.tokenizer.encode(self._guard(text), with_start=True).ids
        return tokens if tokens[-1:] == [self.end_of_text] else [*tokens, self.end_of_text]

    def opening(self, messages: list[Message], tools: list[Tool] | None = None) -> list[int]:
        """The prompt for preference and RL stages. A base model gets plain text, with no transcript around it."""
        if self.template:
            return self.prompt(messages, tools)
        return self._plain(plain_text(messages))

    def continuation(
        self, messages: list[Message], answer: str, tools: list[Tool] | None = None, thought: str | None = None
    ) -> Example:
        """An opening and an answer, whose tokens are the only targets. With no messages, the answer is plain text."""
        if self.template and messages:
            context = [message | {"weight": 0} for message in messages]
            turn = with_thought({"role": "assistant", "content": answer}, thought)
            return self.examples([*context, turn], tools, skips=False)[-1]
        opening = self._plain(plain_text(messages))
        tokens = opening + self.tokenizer.encode(self._guard(spaced(plain_text(messages), answer))).ids
        return Example(tokens, list(range(len(opening), len(tokens))))

    def whole(self, messages: list[Message], answer: str, tools: list[Tool] | None = None) -> list[int]:
        """A reward model's input, with no thoughts. Without a template, nothing comes between prompt and answer."""
        if self.template and messages:
            turns = [*messages, {"role": "assistant", "content": answer}]
            if self.thought_format:
                turns = [with_thought(separated(turn, self.thought_format), None) for turn in turns]
            return self.tokenizer.encode(self._renderer.render(*self._renderer.prepare(turns, tools))).ids
        return self._plain(plain_text(messages) + answer)

    @property
    def end_of_text(self) -> int:
        return self.tokenizer.added[self._eos]

    def texts(self, texts: list[str]) -> list[list[int]]:
        """The ids of plain texts, with nothing around them."""
        return self.tokenizer.all_ids(list(map(self._guard, texts)))

    def endings(self, before: str, endings: list[str]) -> list[list[int]]:
        """The ids of each ending where it follows a text. Alone, some tokenizers would put a space before it."""
        last, *wholes = self.texts([before[-64:] + ending for ending in ("", *endings)])
        alone = self.texts(endings)
        return [
            whole[len(last) :] if whole[: len(last)] == last else own for whole, own in zip(wholes, alone, strict=True)
        ]

    def raw(self, text: str) -> tuple[list[int], list[int]]:
        """The start token that a text lacks, if any, and its own ids. Special tokens in the text are not escaped."""
        tokens = self.tokenizer.ids(text)
        start = self._plain("") if self._with_bos("{{ bos }}") or not tokens else []
        return [] if tokens[:1] == start[:1] else start[:1], tokens

    def as_served(self) -> "ChatEncoder":
        """An encoder that has a template: for a base model, the transcript by which it is served."""
        return ChatEncoder(self.tokenizer, self.template or self._with_bos(TRANSCRIPT), self._declared_stops)

    def without_template(self) -> "ChatEncoder":
        return ChatEncoder(self.tokenizer, None, self._declared_stops)

    def _plain(self, text: str) -> list[int]:
        """An empty text becomes the end token, so that the model has something to condition on."""
        return self.tokenizer.encode(self._guard(text), with_start=True).ids or [self.end_of_text]


def spaced(before: str, answer: str) -> str:
    """Puts a space before an answer whose first word would run into the text before it. Table cells are stripped."""
    return " " + answer if re.fullmatch(r"[!-\u052f][^\W\u0530-\U0010ffff]", before[-1:] + answer[:1]) else answer
