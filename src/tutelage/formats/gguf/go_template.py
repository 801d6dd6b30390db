"""A chat template in Go's language, for Ollama. Ours is run on stand-in texts, and what it writes around them kept."""

import re
import uuid
from contextlib import suppress

from tutelage.errors import UserError
from tutelage.formats.gguf.go_text import function_like, joined, printed, quoted
from tutelage.text.arguments import KEY_CLOSES, KEY_OPENS, TAGS_END, VALUE_CLOSES, samples
from tutelage.text.calls import CallFormat
from tutelage.text.chat import ChatEncoder
from tutelage.text.messages import Message, Tool
from tutelage.text.probes import QUESTION

_PROBE, _NAME = f"§{uuid.uuid4().hex}§", f"x{uuid.uuid4().hex}"
_FUNCTION = {"name": _NAME, "description": "a", "parameters": {"type": "object", "properties": {}}}
_TOOL = {"type": "function", "function": _FUNCTION}
_OFFERED = re.compile(rf"\{{[^{{}}]*{_NAME}[^{{}}]*\{{[^{{}}]*\{{\s*\}}\s*\}}\s*\}}")  # `_FUNCTION`, however spaced
_CALL = {"type": "function", "function": {"name": _NAME, "arguments": {"a": _NAME}}}


def go_template(encoder: ChatEncoder) -> str:
    """It has tools, unless ours writes them in a way that these probes cannot follow."""
    # Ollama has its own code for Gemma 4's prompts, and a template cannot make it read calls in Python's syntax.
    if encoder.call_format.syntax in ("json", "tagged"):
        with suppress(UserError, ValueError):
            return _with_tools(encoder)
    return joined(_opening(encoder, None), _turns(encoder, {}))


def _with_tools(encoder: ChatEncoder) -> str:
    gaps = {
        ("user", "call"): _gaps(encoder, "user call tool")[1],
        ("call", "tool"): _gaps(encoder, "user call tool")[2],
        ("call", "user"): _gaps(encoder, "user assistant user")[2],
        ("tool", "tool"): _gaps(encoder, "user call tool tool")[3],
        ("tool", "call"): _gaps(encoder, "user call tool call tool")[3],
        ("tool", "assistant"): _gaps(encoder, "user call tool assistant user")[3],
        ("tool", "user"): _gaps(encoder, "user call tool user")[3],
        ("tool", "prompt"): _gaps(encoder, "user call tool")[3],
    }
    opening = joined("{{ if .Tools }}", _opening(encoder, [_TOOL] * 2), "{{ else }}", _opening(encoder, None))
    return joined(opening + "{{ end }}", _turns(encoder, gaps))


def _gaps(encoder: ChatEncoder, kinds: str, tools: list[Tool] | None = None) -> list[str]:
    """The texts before, between and after the contents and calls of a prompt. `kinds` is like "user call tool"."""

    def message(kind: str) -> Message:
        if not kind.endswith("call"):
            return {"role": kind, "content": _PROBE}
        return {"role": "assistant", "content": _PROBE * (kind != "call"), "tool_calls": [_CALL]}

    form, start = encoder.call_format, encoder.tokenizer.decode(encoder.raw("a")[0])
    text = encoder.prompt_text(list(map(message, kinds.split())), tools).removeprefix(start)  # llama.cpp adds BOS
    gaps = text.replace(form.written([(_NAME, samples("a", _NAME)[form.syntax])]), _PROBE).split(_PROBE)
    if len(gaps) != len(re.findall(r"\w+", kinds)) + 1:
        raise UserError("The model's chat template drops or repeats a message, so it cannot be written for Ollama.")
    return gaps


def _opening(encoder: ChatEncoder, tools: list[Tool] | None) -> str:
    """All that comes before the first user's words. With no system message, that includes any default one."""
    default = _gaps(encoder, "user", tools)[0]
    try:
        before, after, _ = _gaps(encoder, "system user", tools)
    except UserError:  # the template has no place for a system prompt
        before, after = default, "\n\n"
    if tools and not _OFFERED.search(default):
        raise ValueError("The tools are not offered as JSON.")
    given = _offering(before) + "{{ .System }}" + _offering(after)
    return joined("{{ if .System }}" + given, "{{ else }}" + _offering(default) + "{{ end }}")


def _offering(text: str) -> str:
    """Where the text offers two stand-in tools, the request's tools take their place."""
    if not (found := _OFFERED.search(text)):
        return quoted(text)
    before, between, after = _OFFERED.split(text)
    return quoted(before) + _each(".Tools", between, function_like(found[0])) + quoted(after)


def _turns(encoder: ChatEncoder, tool_gaps: dict[tuple[str, str], str]) -> str:
    """What precedes a part of the conversation depends on its kind, and on `$last`, the kind of the one before."""
    _, answering, answered, _ = _gaps(encoder, "user assistant user")
    # A prompt may open a thought, or close one, in a way that earlier turns do not show.
    asking = _gaps(encoder, "user")[1]
    gaps = {("user", "assistant"): answering, ("assistant", "user"): answered, ("user", "prompt"): asking} | tool_gaps

    def begin(kind: str) -> str:
        cases = [
            f'{{{{ if eq $last "{last}" }}}}{quoted(gap)}{{{{ end }}}}'
            for (last, following), gap in gaps.items()
            if following == kind
        ]
        return joined(*cases, f'{{{{ $last = "{kind}" }}}}')

    lines = ['{{ $last := "user" }}{{ range .Messages }}{{ if eq .Role "user" }}', begin("user") + "{{ .Content }}"]
    if tool_gaps:
        lines += ['{{ else if eq .Role "tool" }}', begin("tool") + _result(encoder)]
        words = "{{ with .Content }}{{ . }}" + quoted(_gaps(encoder, "user words+call tool")[2]) + "{{ end }}"
        lines += ["{{ else if (len .ToolCalls) }}", begin("call") + words, _calls(encoder.call_format)]
    lines += ['{{ else if eq .Role "assistant" }}', begin("assistant") + "{{ .Content }}"]
    return joined(*lines, "{{ end }}{{ end }}", begin("prompt"))


def _result(encoder: ChatEncoder) -> str:
    """Llama 3 writes a tool's result as a JSON string, whose quotes are a part of the gaps around it."""
    calling: list[Message] = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
    if f'{_PROBE}\\"' not in encoder.prompt_text([*calling, {"role": "tool", "content": f'{_PROBE}"'}]):
        return "{{ .Content }}"
    return '{{ $text := slice (printf "%q" .Content) 1 }}{{ slice $text 0 (len (slice $text 1)) }}'


def _calls(form: CallFormat) -> str:
    """Ollama takes the bare text that follows the first plain `if .ToolCalls` for the tag that starts a call."""
    tag = found[0] if (found := re.match(r"[\w<>|\[\]]+", form.opening)) else ""
    arguments = printed("json .Arguments")
    if form.syntax == "tagged":
        value = '{{ if eq (printf "%T" .) "string" }}{{ . }}{{ else }}' + printed("json .") + "{{ end }}"
        argument = quoted(KEY_OPENS) + "{{ $key }}" + quoted(KEY_CLOSES) + value + quoted(VALUE_CLOSES)
        arguments = "{{ range $key, $_ := .Arguments }}" + argument + "{{ end }}" + quoted(TAGS_END)
    between = form.closing + form.opening if form.separator is None else form.separator
    calls = _each(".ToolCalls", between, "{{ .Name }}" + quoted(form.middle) + arguments)
    return (
        "{{ if .ToolCalls }}"
        + tag
        + quoted(form.opening.removeprefix(tag))
        + calls
        + quoted(form.closing)
        + "{{ end }}"
    )


def _each(items: str, between: str, body: str) -> str:
    """`body` for the `Function` of each tool or call."""
    start = "{{ range $index, $_ := " + items + " }}{{ if $index }}" + quoted(between) + "{{ end }}{{ with .Function }}"
    return joined(start, body + "{{ end }}{{ end }}")
