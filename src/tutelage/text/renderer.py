"""Renders conversations with one model's chat template, escaping any special token that users' text spells."""

import re
import uuid
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

from tutelage.batch import common_length
from tutelage.errors import UserError
from tutelage.text.arguments import samples
from tutelage.text.messages import Message, Tool, without
from tutelage.text.probes import PROBE, QUESTION, find_thoughts, find_tools, left_empty, shows_all
from tutelage.text.roles import fit_roles, merge_system_prompts
from tutelage.text.template import Template, TunedTemplate
from tutelage.text.thoughts import THINK_TAGS, separated, with_thought
from tutelage.text.tokenizer import Tokenizer, any_of, is_spacing
from tutelage.text.tools import offered_by_system, one_call_per_turn, spell_out, with_calls_as_text, with_short_ids

_TAG = "x" + uuid.uuid4().hex


class Turn(NamedTuple):
    """An assistant's turn as it is served: the prompt, and what the model then writes, with markers and end token."""

    prompt: str
    thought: str
    answer: str


class Renderer:
    """Messages and tools must go through `prepare` before any other method, except `thinks`."""

    def __init__(self, tokenizer: Tokenizer, source: str, declared_stops: Iterable[int]) -> None:
        self._tokenizer, self.tuned = tokenizer, TunedTemplate.of(source)
        named = {key: value for key, value in tokenizer.settings.items() if key.endswith("_token")}
        if isinstance(extra := tokenizer.settings.get("extra_special_tokens"), dict):
            named = extra | named
        self._template, self._eos = Template(source, named), named["eos_token"]
        self._shows_all = cache(partial(shows_all, self._template))
        self.takes_system = self._shows_all(False, "system user")
        # Mistral 7B v0.3 writes the system prompt into the last message, and only if that is the user's.
        self._system_goes_last = self.takes_system and not self._shows_all(False, "system user assistant")
        self.special = re.compile(any_of(tokenizer.special))

        answered = self._template.render([QUESTION, {"role": "assistant", "content": PROBE}])
        self.before_answer, _, ending = answered.partition(PROBE)
        self.turn_end = found[0] if (found := self.special.search(ending)) else None
        self.stops = {*filter(None, map(tokenizer.spelling, declared_stops)), self.turn_end or self._eos}
        self.tool_use = find_tools(self._template, re.compile(any_of(self.stops)), tokenizer.added)
        self.stops |= {self.tool_use.end} if self.tool_use.end else set()
        self._ends = re.compile(any_of(self.stops))
        # OLMo 3 and gpt-oss end the last turn with a stop token, and earlier turns with another.
        followed = self._template.probe(QUESTION, {"role": "assistant", "content": PROBE}, QUESTION)
        ending = followed.partition(PROBE)[2].partition(QUESTION["content"])[0]
        self._stops_last_only = bool(self.turn_end) and not self._ends.search(ending)
        published = self._template if source == self.tuned.published else Template(self.tuned.published, named)
        self.thought_format = form = find_thoughts(published, self.tuned.published)
        # Some templates of models that cannot think still write an empty thought, in the last turn alone.
        self.by_turns = bool(form or left_empty(self.before_answer))

        # An assistant's words may hold ordinary added tokens, such as <tool_call>: the model makes them itself.
        reserved = {*tokenizer.special, *([form.start, form.end] if form else [])}
        markers = {spelling for spelling in tokenizer.added if spelling in source and not is_spacing(spelling)}
        if self.tool_use.offered:
            markers |= {spelling for spelling in tokenizer.added if re.fullmatch(r"\W+tool\w*\W+", spelling)}
        self.guard, self._guard_answer = tokenizer.guard(reserved | markers), tokenizer.guard(reserved)

    @cached_property
    def call_markers(self) -> frozenset[str]:
        """The special tokens that calls are written with."""
        form = self.tool_use.form
        return frozenset(self.special.findall(form.written([("a", samples("a", "a")[form.syntax])] * 2)))

    def thinks(self, messages: list[Message]) -> bool:
        """Whether the model may think before it answers. With some templates, the system prompt has a say."""
        if not (form := self.thought_format):
            return False
        messages = merge_system_prompts(messages, partial(self._shows_all, False))
        opening = [*(message for message in messages[:1] if message["role"] == "system"), QUESTION]
        usual = self._template.render(opening, ask=True)
        return not form.is_closed(usual) and (
            form.prefills or usual == self._template.render(opening, ask=True, enable_thinking=True)
        )

    def prepare(
        self, messages: list[Message], tools: list[Tool] | None, *, ask: bool = False
    ) -> tuple[list[Message], list[Tool] | None]:
        """Escapes markers in users' text, and rewrites whatever the template would refuse or drop.

        With `ask`, the messages are prepared as they would be with an assistant turn after them.
        """
        use = self.tool_use
        if self.by_turns:
            messages = [separated(message, self.thought_format or THINK_TAGS) for message in messages]
        if any("reasoning_content" in message for message in messages) and not self.thinks(messages):
            messages = [with_thought(message, None) for message in messages]
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            if use.offered:
                messages = with_short_ids(messages)
                messages = one_call_per_turn(messages) if use.form.separator is None else messages
            else:
                messages, tools = spell_out(messages, tools, not self._shows_all(False, "user user")), None
        answer = [{"role": "assistant", "content": ""}] * ask
        messages = fit_roles([*messages, *answer], partial(self._accepts, bool(tools)), self._tokenizer.nothing)
        messages = messages[:-1] if ask else messages
        messages, tools = list(map(self._guarded, messages)), _map_strings(self.guard, tools)
        if tools and use.offered == "system":
            return offered_by_system(messages, tools, self.tuned.system), None
        return messages, tools

    def _accepts(self, with_tools: bool, kinds: str) -> bool:
        if not self.tool_use.writes_calls:  # a call is then text in an ordinary turn
            kinds = kinds.replace("call", "assistant")
        return self._shows_all(with_tools and self.tool_use.offered == "variable", kinds)

    def _guarded(self, message: Message) -> Message:
        guarded = _map_strings(self.guard, message)
        if message["role"] != "assistant":
            return guarded
        guarded["content"] = self._guard_answer(message["content"])
        if "tool_calls" in message and not self.tool_use.writes_calls:
            guarded = with_calls_as_text(self.tool_use.form, guarded)
        is_empty = not (guarded["content"] or "tool_calls" in guarded)
        if is_empty and not self._template.probe(QUESTION, with_thought(guarded, None)):
            guarded["content"] = self._tokenizer.nothing
        return guarded if self.turn_end else guarded | {"content": guarded["content"] + self._eos}

    def render(self, messages: list[Message], tools: list[Tool] | None = None, *, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant's next turn begins."""
        if self._system_goes_last and messages[-1]["role"] != "user":
            messages = self._with_system_in_last_question(messages)
        given = [part for message in messages for part in self._reshaped(message)]
        if self.tool_use.drops_words:
            return self._render_with_words(given, tools, ask)
        return self._template.render(given, tools, ask=ask)

    def _render_with_words(self, messages: list[Message], tools: list[Tool] | None, ask: bool) -> str:
        """Puts a turn's dropped content back before its calls, which are found by a tag in the first one's name."""
        tagged = list(messages)
        for at, message in enumerate(messages):
            if message["content"] and "tool_calls" in message:
                first, *others = message["tool_calls"]
                function = first["function"] | {"name": f"{_TAG}{at}x{first['function']['name']}"}
                tagged[at] = message | {"tool_calls": [first | {"function": function}, *others]}
        opening, space = self.tool_use.form.opening, " " * self.before_answer.endswith(" ")
        return re.sub(
            rf"{re.escape(opening)}{_TAG}(\d+)x",
            lambda found: f"{space}{messages[int(found[1])]['content']}\n{opening}",
            self._template.render(tagged, tools, ask=ask),
        )

    def _with_system_in_last_question(self, messages: list[Message]) -> list[Message]:
        system = messages[0]["content"] if messages[0]["role"] == "system" else self.tuned.system
        at = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
        if system is None or at is None:
            return messages
        question = messages[at] | {"content": f"{system}\n\n{messages[at]['content']}"}
        return [*messages[:at], question, *messages[at + 1 :]]

    def _reshaped(self, message: Message) -> list[Message]:
        """One message, in the shape that the template reads."""
        if self._has_late_words(message):
            return [without(message, "tool_calls"), with_thought(message, None) | {"content": ""}]
        if self.thought_format and self.thought_format.in_parts and (thought := message.get("reasoning_content")):
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
            return [with_thought(message, None) | {"content": parts}]
        return [message]

    def _has_late_words(self, message: Message) -> bool:
        return bool(self.thought_format and self.tool_use.words_last and "tool_calls" in message and message["content"])

    def answer_spans(
        self, text: str, messages: list[Message], tools: list[Tool] | None, turns: list[int]
    ) -> list[tuple[int, int]] | None:
        """The character range of each of these turns in `text`, the whole conversation.

        None if a turn's prompt is not a prefix of `text`, because the template rewrites earlier turns once later ones
        follow. Rendering every prompt would take quadratic time. So after the first prompt, only the latest round is
        rendered behind it, and the full prompt only where that does not match `text`.
        """
        if self._stops_last_only:
            return None
        opening: list[Message] = []
        first, start, spans = "", 0, []
        for before, turn in pairwise([0, *turns]):
            latest = self._added([*opening, *messages[before:turn]], tools, first) if opening else ""
            if latest and text.startswith(latest, start):
                start += len(latest)
            elif turn and text.startswith(asked := self.render(messages[:turn], tools, ask=True)):
                start = len(asked)
                opening, first = opening or messages[:turn], first or asked
            elif turn:
                return None
            else:  # a greeting, which no prompt asks for
                probed = [without(messages[0], "tool_calls") | {"content": PROBE}, *messages[1:]]
                start = common_length(text, self.render(probed, tools))
            spans.append((start, self._end(text, start)))
        return spans

    def _added(self, messages: list[Message], tools: list[Tool] | None, earlier: str) -> str:
        """What these messages' prompt adds to `earlier`. Empty if that is not its prefix, or the template refuses."""
        try:
            asked = self.render(messages, tools, ask=True)
        except UserError:
            return ""
        return asked[len(earlier) :] if asked.startswith(earlier) else ""

    def turn(self, before: list[Message], message: Message, tools: list[Tool] | None) -> Turn:
        """The thought is formatted here, since not every template renders one."""
        prompt = self.render(before, tools, ask=True)
        lead = self.render([*before, {"role": "assistant", "content": PROBE}], tools).partition(PROBE)[0]
        words = message["content"] if self._has_late_words(message) else ""
        text = self.render([*before, with_thought(message, None) | ({"content": ""} if words else {})], tools)
        start = common_length(lead, text)
        if not (form := self.thought_format):
            # The model writes what the template puts between prompt and answer, unless that is an empty thought.
            thought = lead[len(prompt) : start] if lead.startswith(prompt) and not self.by_turns else ""
        elif thought := message.get("reasoning_content", "").strip():
            thought = form.opening * (not form.is_opened(prompt)) + thought + form.closing
        else:  # what the template writes for an empty thought
            thought = lead[len(prompt) :] if lead.startswith(prompt) else form.closing * form.is_opened(prompt)
        return Turn(prompt, thought, words + text[start : self._end(text, start)])

    def after_calls(self, messages: list[Message], results: list[Message], tools: list[Tool] | None) -> str:
        """What a prompt has from the end token of the last of `messages`, through `results`, up to the next turn.

        Unlike the other methods, it takes unprepared messages. The place is found by a tag in the first result, so
        it does not matter how the template writes, or rewrites, the turns before it.
        """
        tagged = [results[0] | {"content": _TAG + results[0]["content"]}, *results[1:]]
        text = self.render(*self.prepare([*messages, *tagged], tools, ask=True), ask=True)
        before, tag, after = text.partition(_TAG)
        if not (tag and (ends := list(self._ends.finditer(before)))):
            raise UserError("The model's chat template has no place for a tool's result after a call.")
        return before[ends[-1].start() :] + after

    def _end(self, text: str, start: int) -> int:
        if end := self._ends.search(text, start):
            return end.end()
        raise UserError("the model's chat template leaves this assistant turn without an end token")


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
