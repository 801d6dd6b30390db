"""Ollama's Modelfile."""

from collections.abc import Mapping

from tutelage.console import Reporter
from tutelage.formats.gguf.go_template import go_template
from tutelage.text.chat import ChatEncoder
from tutelage.text.template import TunedTemplate

# Ollama's own defaults truncate and penalize, so a setting that the model leaves out is written as off.
_OFF = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def modelfile(filename: str, encoder: ChatEncoder, sampling: Mapping[str, float], reporter: Reporter) -> str:
    """`sampling` holds the model's defaults, as `load_sampling` gives them."""
    stops = [encoder.tokenizer.spelling(token) for token in sorted(encoder.stop_ids)]
    template = go_template(encoder) if encoder.template else "{{ .Prompt }}"
    lines = [f'FROM "./{filename}"', f'TEMPLATE """{template}"""']
    if encoder.call_format.syntax == "tagged" and "if .Tools" in template:  # Ollama's default parser reads only JSON
        lines.append(f"PARSER {'qwen3.5' if encoder.thinks else 'qwen3-coder'}")
    # The template holds the system prompt too, but for some families, such as Gemma 4, Ollama ignores the template.
    if system := TunedTemplate.of(encoder.template or "").system:
        if _can_be_quoted(system):
            lines.append(f'SYSTEM """{system}"""')
        else:
            reporter.say(
                'A Modelfile\'s SYSTEM cannot hold """ or unprintable characters, so the system prompt is only in its '
                "TEMPLATE. Ollama ignores that for Gemma 4: send the system prompt with each request."
            )
    for name, value in {**_OFF, **sampling}.items():
        lines.append(f"PARAMETER {name.replace('repetition', 'repeat')} {value}")
    return "\n".join(lines + [f'PARAMETER stop "{stop}"' for stop in stops if stop]) + "\n"


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, so the rest of a text with three quotes would be read as commands."""
    return '"""' not in text and all(character.isprintable() or character in "\n\t" for character in text)
