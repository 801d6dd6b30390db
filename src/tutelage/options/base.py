"""How options are checked, and the groups that several commands share."""

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from cyclopts import Parameter

from tutelage.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Thinking = Literal["on", "off"]
Paths = Annotated[Sequence[str | Path], Parameter(consume_multiple=True)]  # as a shell expands docs/*.pdf

# The least value of each count, and the range of each other number, wherever it appears.
_COUNTS = {
    0: "seed eval_rows patience shots port max_queue recent_mb store_mb",
    1: "epochs steps batch_size micro_batch max_rows max_tokens lora_rank save_every keep cache_mb group_size "
    "ppo_epochs minibatches depth student_layers dp tp pp upload_mb max_turns",
    2: "max_length",
    64: "window",
    256: "calibration_tokens",
    300: "vocab_size",
}
_NUMBERS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "lr beta temperature clip memory tool_timeout": ("above 0", lambda value: 0 < value < math.inf),
    "kl max_kl target_kl unfinished_penalty replay": ("0 or more", lambda value: 0 <= value < math.inf),
    "gae_lambda max_same hard_weight recombine": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "dropout": ("at least 0 and under 1", lambda value: 0 <= value < 1),
}
_AT_LEAST = {name: least for least, names in _COUNTS.items() for name in names.split()}
_RANGES = {name: allowed for names, allowed in _NUMBERS.items() for name in names.split()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_on(thinking: Thinking | bool | None) -> bool | None:
    """None leaves it to the model."""
    if thinking not in ("on", "off", True, False, None):
        raise UserError(f"thinking must be on or off, not {thinking!r}.")
    return None if thinking is None else thinking in ("on", True)


def _lack(field: Field[Any], value: Any) -> str | None:
    """What an option must be, if this value is not."""
    name, kinds = field.name, (field.type, *get_args(field.type))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices and value not in choices:
        return f"one of {', '.join(map(str, choices))}"
    if field.type is bool and not isinstance(value, bool):
        return "true or false"
    if value is None:
        return None
    if name in _AT_LEAST and not (isinstance(value, int) and value >= _AT_LEAST[name]):
        return f"a whole number of at least {_AT_LEAST[name]}"
    special = field.default, *field.metadata.get("also_allowed", ())
    if name in _RANGES and value not in special and not (isinstance(value, int | float) and _RANGES[name][1](value)):
        return _RANGES[name][0]
    return "text" if str in kinds and isinstance(value, int | float | dict) else None


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Options from keywords. An unknown one is refused."""
        names = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - names):
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, names, n=1))
            raise UserError(f"There is no option {name}.{hint}")
        for field in fields(cls):
            if field.default is MISSING and field.name not in given:
                raise UserError(f"The option {field.name} is needed.")
        return cls(**given)

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            is_list = get_origin(field.type) is Sequence or field.type is Paths
            if is_list and not isinstance(value, list | tuple):  # one by itself, from Python
                object.__setattr__(self, name, value := [value])
            if name == "thinking" and isinstance(value, bool):  # from Python or TOML
                object.__setattr__(self, name, value := "on" if value else "off")
            if value is not field.default and (wanted := _lack(field, value)):
                raise UserError(f"{flag(name)} must be {wanted}, not {value!r}.")

    def _one_of(self, *names: str) -> None:
        if len(given := [flag(name) for name in names if getattr(self, name)]) > 1:
            raise UserError(f"{given[0]} and {given[1]} exclude each other. Give one of them.")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    columns: str | None = None
    """Which columns to use, such as prompt=Subject+Body,response=Reply, or record=Name+City for a JSON answer."""
    sheet: str | None = None
    """The sheet of an Excel file."""
    encoding: str | None = None
    """The encoding of a text file, if it is not to be detected."""

    @property
    def reading(self) -> dict[str, Any]:
        """The keywords for `data.reader.read`."""
        return {"columns": self.columns, "sheet": self.sheet, "encoding": self.encoding}


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    max_length: int | None = None
    """Cut rows to this many tokens. Default: 2,048, or the model's context if that is less."""
    system: str | None = None
    """A system prompt for rows that have none. Training saves it as the model's default."""
    thinking: Thinking | None = None
    """Whether a model that can think does so. Training saves it. Default: as the rows' answers show, or as tuned."""


@dataclass(frozen=True, kw_only=True)
class DocumentOptions(Options):
    documents: Paths = ()
    """PDF, Word, HTML or Markdown files, or folders of them, in which to look up each question."""


@dataclass(frozen=True, kw_only=True)
class FolderOptions(Options):
    out: str | Path
    """The folder for the new model."""
    overwrite: bool = False
    """Replace an earlier run in --out."""

    @property
    def resumes(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class WorkspaceOptions(Options):
    workspace: str | Path
    """The folder in which `tutelage serve` keeps people's ratings."""


@dataclass(frozen=True, kw_only=True)
class ToolOptions(Options):
    tools: Sequence[str] = ()
    """A Python file of typed functions, or of a class, that the model may call; or file.py:name. Repeat to add."""
    max_turns: int = 8
    """The most turns that the model takes with --tools, its answer included."""
    tool_timeout: float = 30.0
    """The seconds after which a tool's call counts as failed."""


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(ToolOptions):
    reward: Sequence[str] = ()
    """A reward model, file.py:function, exact, number, json or regex:PATTERN. Repeat to add; 0.5*json weighs one."""
    rubric: str | None = None
    """What makes an answer good. With it, a --reward may be a judge: a chat model, or an endpoint's address."""
    judge_model: str | None = None
    """The judge's name at its endpoint, if that has several."""
    max_tokens: int | None = None
    """The most tokens in an answer, or in a turn. Default: 128, more for a model that thinks, or 32 for plain text."""
    temperature: float = 1.0
    """The temperature at which answers are sampled."""
