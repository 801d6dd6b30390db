"""The options of the commands that use a model as it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tutelage.errors import UserError
from tutelage.options.base import (
    DEFAULT_MODEL,
    DataOptions,
    Device,
    DocumentOptions,
    FolderOptions,
    Options,
    ReadOptions,
    RolloutOptions,
    Thinking,
    ToolOptions,
    WorkspaceOptions,
    flag,
)


@dataclass(frozen=True, kw_only=True)
class InspectOptions(DataOptions):
    model: str = DEFAULT_MODEL
    """The model whose tokenizer and template to use."""


@dataclass(frozen=True, kw_only=True)
class ExportFeedbackOptions(WorkspaceOptions):
    out: str | Path
    """The JSONL file to write."""
    stage: Literal["sft", "dpo", "kto"] | None = None
    """The stage to write rows for. Default: the one that fits the feedback, or kto, which can take every kind."""
    overwrite: bool = False
    """Replace a file that holds other rows than this feedback's. An earlier export of it is replaced anyway."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    quant: Literal["auto", "none", "int8", "int4"] = "auto"
    """How to keep the weights. auto is int8 on a CPU, and 16 bits on a GPU; none is the exact model."""
    device: Device = "auto"
    """Where to run."""
    cache_mb: int | None = None
    """Megabytes for the key-value cache, which also bound the context. Default: 1,024, or up to a quarter of a GPU."""
    window: int | None = None
    """Let a conversation outgrow the context: the model sees only this many tokens, the first and the latest."""
    thinking: Thinking | None = None
    """Whether a model that can think does so before it answers. Default: as it was tuned."""
    speculation: Literal["on", "off"] = "on"
    """Guess the next tokens from the text so far, and check them all in one step. It changes speed, not answers."""
    draft: str | None = None
    """A much smaller model with the same tokenizer, which guesses too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft and self.speculation == "off":
            raise UserError("--draft makes guesses for speculation. Leave out --draft or --speculation off.")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(DocumentOptions, RolloutOptions, DataOptions, LoadOptions):
    against: str | None = None
    """A second model to compare with, on the same rows."""
    max_rows: int | None = None
    """Evaluate on a random sample of this many rows."""
    seed: int = 0
    """Decides the sample, and the answers that --reward scores."""
    report: str | Path | None = None
    """Also write the result, with sample answers, to this HTML file."""
    task: Literal["auto", "answers", "choice", "last-word", "number"] = "auto"
    """What to measure. auto goes by the columns; answers compares the model's answers with the rows'."""
    judge: str | None = None
    """A model, or the address of an OpenAI-compatible endpoint, that compares the two models' answers."""
    shots: int = 0
    """Give the --against model this many examples in its prompt, to see whether tuning beat prompting."""
    shots_from: str | Path | None = None
    """The file of those examples, such as the training data. Default: rows of the data, which are then not asked."""
    train_data: str | Path | None = None
    """The file that the model was tuned on, to fit the cheap rivals and to judge whether more rows would help."""
    teacher: str | None = None
    """Also measure the KL divergence from this model."""
    max_tokens: int | None = None
    """The most tokens in an answer. Default: 256 for a number or a judge, 128 for --reward, and more to think."""
    temperature: float = field(default=1.0, metadata={"also_allowed": [0]})
    """The temperature of the answers that --reward scores, or 0 for greedy ones. All others are greedy."""
    system: str | None = None
    """A system prompt for rows that have none."""
    thinking: Thinking | None = None
    """Whether a model that can think does so before it answers. Default: as it was tuned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "judge", "rubric", "shots":
            if getattr(self, name) and not self.against:
                raise UserError(f"{flag(name)} compares two models. Name the other with --against.")
        self._one_of("judge", "reward", "teacher")
        self._one_of("shots", "teacher")
        for name in "shots", "judge", "reward", "teacher", "train_data":
            self._one_of("documents", name)
        for name in "tools", "rubric":
            if getattr(self, name) and not self.reward:
                raise UserError(f"{flag(name)} needs a --reward that scores the answers.")


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(DocumentOptions, ToolOptions, ReadOptions, LoadOptions):
    out: str | Path
    """The file to write: .jsonl, .csv or .xlsx."""
    system: str | None = None
    """A system prompt for rows that have none."""
    max_tokens: int | None = None
    """The most tokens in an answer. Default: 512, and 2,048 more for a model that thinks."""
    temperature: float = 0.0
    """0 takes the likeliest token each time; 1 samples as the model believes."""
    seed: int = 0
    """Decides sampled answers."""
    overwrite: bool = False
    """Replace the file if it exists."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of("tools", "documents")


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ReadOptions):
    teacher: str
    """The model that writes the rows, or the address of an OpenAI-compatible endpoint."""
    out: str | Path
    """The JSONL file to write."""
    teacher_model: str | None = None
    """The teacher's name at its endpoint, if that has several."""
    max_rows: int | None = None
    """The most rows to ask the teacher for. Default: 1,000 from documents, or 16 for each example."""
    seed: int = 0
    """Decides the sample of passages, and what the teacher writes."""
    device: Device = "auto"
    """Where to run the teacher."""
    overwrite: bool = False
    """Replace the file if it exists."""


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ReadOptions):
    out: str | Path
    """The list to write: .csv, .xlsx or .jsonl."""
    model: str | None = None
    """Also list the rows whose answers this model finds least likely."""
    device: Device = "auto"
    """Where to run --model."""
    overwrite: bool = False
    """Replace the file if it exists."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ReadOptions):
    data: str | Path | None = None
    """Evaluate every run on this file's rows. Default: show the verdicts that the runs stored."""
    max_rows: int | None = None
    """Evaluate on a random sample of this many rows."""
    device: Device = "auto"
    """Where to run."""


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(ReadOptions):
    calibration: str | Path | None = None
    """A data file like the text that the model will meet. Default: text that the model writes."""
    calibration_tokens: int = 32_768
    """How much text INT4 is fitted to. Time and memory grow with it."""
    seed: int = 0
    """The seed for choosing and writing the calibration text."""


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(FolderOptions, CalibrationOptions):
    quant: Literal["int8", "int4"] = "int8"
    """int8 loses almost nothing. int4 is calibrated, which takes minutes."""


@dataclass(frozen=True, kw_only=True)
class PushOptions(Options):
    public: bool = False
    """Let anyone download the model. Its weights can reproduce training rows."""
    overwrite: bool = False
    """Replace the model in a repository that already has files."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(CalibrationOptions):
    gguf: str | Path
    """The file to write. A Modelfile for Ollama goes beside it."""
    quant: Literal["auto", "none", "int8", "int4"] = "auto"
    """auto keeps a quantized model's own values, and is int8 for any other. int4 is calibrated."""
    overwrite: bool = False
    """Replace the files if they exist."""


@dataclass(frozen=True, kw_only=True)
class ServeOptions(DocumentOptions, LoadOptions):
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs --api-key."""
    port: int = 8000
    """The port to listen on; 0 takes a free one."""
    api_key: str | None = field(default=None, repr=False)
    """The key that clients must send. Default: TUTELAGE_API_KEY. Without one, any key is accepted."""
    admin_key: str | None = field(default=None, repr=False)
    """The key for everyone's feedback, stored completions, files, jobs and batches. Default: TUTELAGE_ADMIN_KEY."""
    workspace: str | Path | None = None
    """The folder for people's ratings, uploads and jobs. Default: the first model's own folder in workspaces/."""
    compare: str | None = None
    """A second model, which the page sets beside the first in blind comparisons."""
    upstream: str | None = None
    """An OpenAI-compatible API, such as https://api.openai.com/v1, whose calls to pass on and record."""
    cors: Sequence[str] = ()
    """A web site that may call the server from its visitors' browsers, such as https://app.example, or * for all."""
    max_queue: int = 256
    """How many answers may wait for those being written, 64 or on a GPU 256. Further requests get a 429."""
    recent_mb: int = 32
    """The memory for conversations that have not been rated, in megabytes. The oldest expire."""
    store_mb: int = 256
    """The disk space for stored and recorded completions, in megabytes. The oldest are deleted; 0 stores none."""
    upload_mb: int = 200
    """The largest upload, in megabytes."""

    def __post_init__(self) -> None:
        for name in "api_key", "admin_key":
            if not isinstance(getattr(self, name), str | None):  # the usual message would show the key
                raise UserError(f"{flag(name)} must be text.")
        super().__post_init__()
        if self.upstream is not None and not re.fullmatch(r"https?://[^/\s@?#]+[^\s@?#]*", self.upstream):
            raise UserError(
                "--upstream must be an address alone, such as https://api.openai.com/v1. "
                "Its key goes in TUTELAGE_UPSTREAM_KEY."
            )
