"""Finds how a chat template treats roles, thoughts and tools, by rendering conversations of placeholder texts."""

import re
import uuid
from collections.abc import Collection
from dataclasses import replace

from tutelage.batch import common_length
from tutelage.text.arguments import samples
from tutelage.text.calls import MARKER, CallFormat
from tutelage.text.messages import Message
from tutelage.text.template import Template
from tutelage.text.thoughts import THINK_TAGS, ThoughtFormat
from tutelage.text.tools import CALL_ID, ToolUse, json_calls

PROBE = "§" + uuid.uuid4().hex  # a placeholder for a text, to see where the template puts it
QUESTION: Message = {"role": "user", "content": "Hi"}

_NAME, _VALUE, _THOUGHT = (f"x{uuid.uuid4().hex}" for _ in range(3))
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "", "parameters": {"properties": {}}}}]
_CALL = {"id": "0" * CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": {"a": _VALUE}}}
_CHANNEL = ThoughtFormat("<|channel>", "thought\n", "\n", "<channel|>", "")


def shows_all(template: Template, with_tools: bool, kinds: str) -> bool:
    """Whether the prompt for messages of these kinds, such as "user call tool", shows each one in its role."""
    texts = [f"{_VALUE}{number}x" for number, _ in enumerate(kinds.split())]
    messages, tools = list(map(_probe_message, kinds.split(), texts)), _TOOLS if with_tools else None
    prompt = template.probe(*messages, tools=tools, ask=True)
    answers = [at for at, kind in enumerate(kinds.split()) if kind == "assistant"]
    for at in answers[:1]:
        as_user = [*messages[:at], _probe_message("user", texts[at]), *messages[at + 1 :]]
        if prompt == template.probe(*as_user, tools=tools, ask=True):
            return False  # with tools, Llama 3 takes the first message for the user's, whatever its role
        if at + 1 in answers and len({prompt.partition(text)[0][-4:] for text in texts[at : at + 2]}) > 1:
            return False  # the second of two answers in a row has no header of its own
    return all(text in prompt for text in texts)


def _probe_message(kind: str, text: str) -> Message:
    if kind == "call":
        call = _CALL | {"function": {"name": _NAME, "arguments": {"a": text}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": kind, "content": text} | ({"tool_call_id": _CALL["id"]} if kind == "tool" else {})


def find_thoughts(template: Template, source: str) -> ThoughtFormat | None:
    """A model thinks if its template has a switch for that, or if its prompt opens a thought or asks for one."""
    on, off = (template.probe(QUESTION, ask=True, enable_thinking=value) for value in (True, False))
    mentioned = (form for form in (THINK_TAGS, _CHANNEL) if form.end in source or form.is_opened(on))
    form = _thought_written(template) or left_empty(off[common_length(on, off) :]) or next(mentioned, None)
    if form is None or form.is_closed(on):
        return None
    if on != off:
        return replace(form, prefills=form.is_closed(off))
    return replace(form, switch=form.opening * (not form.is_opened(on)) + form.closing) if form.start in on else None


def _thought_written(template: Template) -> ThoughtFormat | None:
    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": PROBE}]
    around = rf"({MARKER})(\w*\s*){_THOUGHT}(\s*)({MARKER})(\s*){PROBE}"
    for turn in {"content": PROBE, "reasoning_content": _THOUGHT}, {"content": parts}:
        if found := re.search(around, template.probe(QUESTION, {"role": "assistant"} | turn, enable_thinking=True)):
            start, lead, tail, end, gap = found.groups()
            return ThoughtFormat(start, lead, tail, end, gap, in_parts=turn["content"] is parts)
    return None


def left_empty(prompt: str) -> ThoughtFormat | None:
    """If a text ends with an empty thought, that thought's format."""
    found = re.search(rf"({MARKER})(\w*\n)(\n)({MARKER})(\s*)\Z", prompt)
    return ThoughtFormat(found[1], found[2], found[3], found[4], found[5]) if found else None


def find_tools(template: Template, ends: re.Pattern[str], added: Collection[str]) -> ToolUse:
    """`ends` finds the end of a turn, and `added` are the tokenizer's added tokens."""
    if use := _calls_written(template, ends, added):
        return use
    # Some templates offer tools, and leave the calls to be written in the content.
    offer = template.probe(QUESTION, tools=_TOOLS, ask=True)
    if _NAME in offer and '<tool_call>\n{"name"' in offer:
        return ToolUse(json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"), "variable")
    if _NAME in offer and "<|tool_call_start|>" in added:
        return ToolUse(CallFormat("<|tool_call_start|>[", "(", ", ", "]<|tool_call_end|>", "python"), "variable")
    if "<|tool_call|>" in added:
        listed = json_calls("<|tool_call|>[", ", ", "]" + "<|/tool_call|>" * ("<|/tool_call|>" in added))
        if _NAME in offer:
            return ToolUse(listed, "variable")
        if _NAME in template.probe({"role": "system", "content": "Hi", "tools": _NAME}, QUESTION):
            return ToolUse(listed, "system")
    return ToolUse()


def _calls_written(template: Template, ends: re.Pattern[str], added: Collection[str]) -> ToolUse | None:
    def turn(**fields: object) -> str:
        return template.probe(QUESTION, {"role": "assistant"} | fields, tools=_TOOLS)

    for calls in [_CALL, _CALL], [_CALL]:
        calling = turn(content="", tool_calls=calls)
        start = common_length(turn(content=PROBE).rpartition(PROBE)[0], calling)
        written, *after = ends.split(calling[start:].strip())
        end = None if after else max((token for token in added if written.endswith(token)), key=len, default=None)
        for syntax, arguments in samples("a", _VALUE).items():
            form = CallFormat.seen_in(written.strip(), _NAME, arguments, syntax)
            if form and _NAME in calling[:start]:
                if end and end not in (form.separator or ""):
                    form = replace(form, closing=form.closing.removesuffix(end))
                else:
                    end = None
                both = turn(content=PROBE, tool_calls=calls)
                return ToolUse(form, "variable", True, end, both.find(PROBE) > both.rfind(_VALUE), PROBE not in both)
    return None
