"""Ollama's Modelfile. Its templates are Go's, so ours is run on stand-in texts, and what it writes around them kept."""

import json
import re
import uuid
from collections.abc import Mapping

from tutelage.errors import UserError
from tutelage.text.chat import ChatEncoder

# Ollama's own defaults truncate and penalize, so a setting that the model leaves out is written as off.
_OFF = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def modelfile(filename: str, encoder: ChatEncoder, sampling: Mapping[str, float] = _OFF) -> str:
    """`sampling` holds the model's defaults, as `load_sampling` gives them."""
    stops = [encoder.tokenizer.spelling(token) for token in sorted(encoder.stop_ids)]
    lines = [f'FROM "./{filename}"', f'TEMPLATE """{_template(encoder) if encoder.template else "{{ .Prompt }}"}"""']
    for name, value in {**_OFF, **sampling}.items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return "\n".join(lines + [f'PARAMETER stop "{stop}"' for stop in stops if stop]) + "\n"


def _template(encoder: ChatEncoder) -> str:
    probe, start = f"§{uuid.uuid4().hex}§", encoder.tokenizer.decode(encoder.raw("a")[0])

    def around(*roles: str) -> list[str]:
        text = encoder.prompt_text([{"role": role, "content": probe} for role in roles])
        return text.removeprefix(start).split(probe)  # llama.cpp adds BOS itself

    opening, asking = around("user")  # the opening holds the default system prompt, if there is one
    _, answering, answered, _ = around("user", "assistant", "user")
    try:
        before, after, _ = around("system", "user")
    except (UserError, ValueError):  # the template has no place for a system prompt
        before, after = opening, "\n\n"
    # A prompt may open a thought, or close one, in a way that earlier turns do not show.
    asked, ending = (asking, "") if answering.startswith(asking) else ("", asking)
    return (
        f"{{{{ if .System }}}}{_text(before)}{{{{ .System }}}}{_text(after)}{{{{ else }}}}{_text(opening)}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}' + _text(asked)
        + '{{ else if eq .Role "assistant" }}' + _text(answering[len(asked) :])
        + "{{ .Content }}" + _text(answered) + "{{ end }}{{ end }}" + _text(ending)
    )  # fmt: skip


def _text(text: str) -> str:
    """A Go string, in which neither braces nor quotes can end the template."""
    quoted = re.sub(
        r"\\(.)", lambda found: r"\x22" if found[1] == '"' else found[0], json.dumps(text, ensure_ascii=False)
    )
    return f"{{{{ {quoted} }}}}" if text else ""
