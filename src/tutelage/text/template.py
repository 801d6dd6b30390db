"""Chat templates: Jinja programs that come with a model, and so run in a sandbox."""

import json
import re
import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tutelage.errors import UserError
from tutelage.text.messages import Message, Tool, to_json

CHATML_MARKERS = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{{ bos }}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# For chatting with an untuned base model: a plain transcript, with no special tokens that it has never seen.
TRANSCRIPT = (
    "{{ bos }}{% for message in messages %}"
    "{{ message.role | capitalize + ': ' + message.content + '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

_SYSTEM_OPENS = "{%- if messages[0].role != 'system' %}{%- set messages = [{'role': 'system', 'content': "
_SYSTEM_CLOSES = "}] + messages %}{%- endif %}{{- '' }}"
_SYSTEM_AS_USER = (
    "{%- if messages[0].role == 'system' and messages[1] is defined and messages[1].role == 'user' %}"
    "{%- set messages = [{'role': 'user', 'content': messages[0].content + '\\n\\n' + messages[1].content}]"
    " + messages[2:] %}{%- endif %}{{- '' }}"
)
_THINKING = "{%- if enable_thinking is not defined %}{%- set enable_thinking = VALUE %}{%- endif %}{{- '' }}"
_SWITCH = "{{ VALUE if add_generation_prompt and not enable_thinking else '' }}"
_STRING = r'"(?:[^"\\]|\\.)*"'


def _pattern(text: str, value: str) -> str:
    return re.escape(text).replace("VALUE", f"({value})")


_TUNED = re.compile(
    f"(?:{_pattern(_SYSTEM_OPENS + 'VALUE' + _SYSTEM_CLOSES, _STRING)})?({re.escape(_SYSTEM_AS_USER)})?"
    f"(?:{_pattern(_THINKING, 'true|false')})?(.*?)(?:{_pattern(_SWITCH, _STRING)})?",
    re.DOTALL,
)


@dataclass(frozen=True)
class TunedTemplate:
    """A published template, and the defaults that tuning adds to its Jinja source, so that other programs apply them.

    `system` goes first in any conversation that brings no system message. `thinking` is the default of
    `enable_thinking`. When that is false a prompt ends on `switch`, for a template that has no switch of its own.
    `system_as_user` moves the system prompt into the first user turn, for a template that has no system role.
    """

    published: str
    system: str | None = None
    thinking: bool | None = None
    switch: str = ""
    system_as_user: bool = False

    @classmethod
    def of(cls, source: str) -> "TunedTemplate":
        found = _TUNED.fullmatch(source)
        assert found
        system, thinking, switch = (json.loads(text or "null") for text in found.group(1, 3, 5))
        return cls(found[4], system, thinking, switch or "", bool(found[2]))

    def source(self, *, firm: bool = False) -> str:
        """With `firm`, a template that was tuned not to think ignores `enable_thinking`."""
        system = "" if self.system is None else _SYSTEM_OPENS + to_json(self.system) + _SYSTEM_CLOSES
        system += _SYSTEM_AS_USER * self.system_as_user
        thinking = "" if self.thinking is None else _THINKING.replace("VALUE", to_json(self.thinking))
        if firm and self.thinking is False:
            thinking = "{%- set enable_thinking = false %}{{- '' }}"
        if not self.switch:
            return system + thinking + self.published
        published = self.published.removesuffix("\n")  # Jinja drops a newline only at the very end of a source
        return system + thinking + published + _SWITCH.replace("VALUE", to_json(self.switch))


class Template:
    """Renders as `transformers` does. `named_tokens` are the variables `bos_token`, `eos_token` and so on."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": _refuse, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from None
        self._template.globals = {**environment.globals, **functions, **named_tokens}  # a flat dict renders faster
        # The templates of vision models read only a list of content parts.
        self._needs_parts = False
        plain, parts = ({"role": "user", "content": content} for content in ("§§", [{"type": "text", "text": "§§"}]))
        self._needs_parts = "§§" not in self.probe(plain, ask=True) and "§§" in self.probe(parts, ask=True)

    def probe(self, *messages: Message, tools: list[Tool] | None = None, **settings: bool) -> str:
        """The rendered conversation, or an empty string if the template refuses it."""
        try:
            return self.render(list(messages), tools, **settings)
        except UserError:
            return ""

    def render(
        self, messages: list[Message], tools: list[Tool] | None = None, *, ask: bool = False, **more: bool
    ) -> str:
        """With `ask`, the text ends where the assistant's next turn begins."""
        if self._needs_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=ask, **more
            )
        except Exception as error:  # a template is untrusted code, and may raise anything
            raise UserError(f"the model's chat template refuses this conversation: {error}") from None


def _strftime_now(form: str) -> str:
    """Windows spells a number without leading zeros as %#d, and refuses %-d."""
    return datetime.now().strftime(form.replace("%-", "%#") if sys.platform == "win32" else form)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _GenerationTag(jinja2.ext.Extension):
    """Lets through the {% generation %} blocks with which some templates mark answers. We find answers ourselves."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
