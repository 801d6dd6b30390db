"""What `--reward` names, as one weighted sum."""

import inspect
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tutelage.data.names import format_names
from tutelage.data.nested import as_reference, lookup, reference_column
from tutelage.data.records import json_as_written
from tutelage.data.rows import Row
from tutelage.engine.clients import is_endpoint
from tutelage.errors import RewardError, UserError
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import Source, locate
from tutelage.models.transformer import Transformer
from tutelage.rl.episodes import Episode
from tutelage.rl.reward_model import RewardModel
from tutelage.rl.user_code import described, on_loop, run_file
from tutelage.rl.verifiers import final_answer, is_json, same_number, same_text

_WEIGHTED = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*\*\s*(.+)", re.DOTALL)
_FUNCTION = re.compile(r"(.+\.py)(?::(\w+))?")
_CHECK = re.compile(r"(exact|number)(?::(.+))?|json|regex:(.+)", re.DOTALL)


def anchored(spec: str, place: Callable[[str], str]) -> str:
    """A reward with `place` applied to the file or model that it names."""
    weight, name = (f"{found[1]}*", found[2]) if (found := _WEIGHTED.fullmatch(spec)) else ("", spec)
    if _CHECK.fullmatch(name) or is_endpoint(name):
        return spec
    path = found[1] if (found := _FUNCTION.fullmatch(name)) else name
    return weight + place(path) + name[len(path) :]


@dataclass(frozen=True)
class _Check:
    """A built-in check or the user's function. It takes the answer's text, or else the episode, and the row."""

    weight: float
    function: Callable[[Any, Row], Any]
    name: str = ""
    reads_episode: bool = False

    @classmethod
    def of(cls, weight: float, function: Callable[..., Any]) -> "_Check":
        """A function asks for the episode by the name of its first parameter."""
        names: list[str] = []
        with suppress(ValueError):  # one that is written in C may have no signature
            names = list(inspect.signature(function).parameters)
        name = getattr(function, "__name__", "")
        return cls(weight, lambda given, row: function(given, deepcopy(row.record)), name, names[:1] == ["episode"])

    def start(self, row: Row, episode: Episode) -> float | Future[Any]:
        """The weighted score or, from an async function, what `finish` makes it of."""

        def call() -> Any:
            value = self.function(episode.copy() if self.reads_episode else episode.answer, row)
            return on_loop(value) if inspect.isawaitable(value) else value

        return self._guarded(call, row, episode)

    def finish(self, started: float | Future[Any], row: Row, episode: Episode) -> float:
        return self._guarded(started.result, row, episode) if isinstance(started, Future) else started

    def _guarded(self, call: Callable[[], Any], row: Row, episode: Episode) -> Any:
        try:
            if isinstance(value := call(), Future):
                return value
            if hasattr(value, "__float__") and math.isfinite(value):
                return self.weight * float(value)
            fault, cause = f"returned {reprlib.repr(value)}", None
        except Exception as error:
            if isinstance(error, UserError) and not self.name:  # a built-in check says itself what is wrong
                raise
            fault, cause = f"raised {described(error)}", error
        raise RewardError(
            f"{row.place}: the reward function {self.name} {fault} for the answer {reprlib.repr(episode.answer)}."
        ) from cause


class Rewards:
    """A spec is a string as `--reward` takes it, a function, or a (weight, function or string) pair."""

    def __init__(self, specs: Sequence[Any], rows: list[Row], rubric: str | None = None) -> None:
        """Checks that each reward can score these rows. Reward models wait for `load`, and a judge is only named."""
        self._checks: list[_Check] = []
        self.sources: list[tuple[float, Source]] = []
        self.models: list[RewardModel] = []
        judges: list[tuple[float, Source | str]] = []
        for spec in specs:
            weight, spec = spec if isinstance(spec, tuple) else (1.0, spec)
            if isinstance(spec, str) and (found := _WEIGHTED.fullmatch(spec)):
                weight, spec = float(found[1]), found[2]
            if callable(spec):
                self._checks.append(_Check.of(weight, spec))
            elif found := _CHECK.fullmatch(str(spec)):
                self._checks.append(_Check(weight, _built_in(found, rows)))
            elif is_endpoint(spec):
                judges.append((weight, spec))
            elif found := _FUNCTION.fullmatch(str(spec)):
                self._checks.append(_Check.of(weight, _from_file(Path(found[1]).expanduser(), found[2] or "reward")))
            elif load_config(source := _model(spec)).scalar:
                self.sources.append((weight, source))
            else:
                judges.append((weight, source))
        if judges and not (rubric and rubric.strip()):
            name = getattr(judges[0][1], "name", judges[0][1])
            raise UserError(
                f"{name} is not a reward model. Add --rubric to have it judge, or make one with `tutelage reward`."
            )
        if rubric is not None and len(judges) != 1:
            raise UserError("--rubric needs exactly one --reward that is a judge: a chat model or an endpoint.")
        self.judge = judges[0] if judges else None  # its weight, and its model or address

    def load(self, base: Transformer | None = None, *, mapped: bool = False) -> list[Transformer]:
        """Load the reward models, sharing what they can with `base`. The caller sets their precision and device."""
        self.models = [RewardModel(source, base, mapped) for _, source in self.sources]
        return [scorer.model for scorer in self.models]

    def checked(self, rows: Sequence[Row], episodes: Sequence[Episode]) -> list[float]:
        """Each episode's weighted sum of the checks and functions. Async functions run for all episodes at once."""
        cases, started = [(check, *case) for case in zip(rows, episodes, strict=True) for check in self._checks], []
        try:
            for check, row, episode in cases:
                started.append(check.start(row, episode))
            scores = [check.finish(each, row, own) for each, (check, row, own) in zip(started, cases, strict=True)]
        finally:
            for each in started:
                if isinstance(each, Future):
                    each.cancel()
        size = len(self._checks)
        return [math.fsum(scores[at * size : (at + 1) * size]) for at in range(len(rows))]

    def prefers(self, answer: str, other: str, rows: Sequence[Row]) -> bool:
        """Whether, for some row, a check of the answer's text pays more for one than for the other."""

        def paid(check: _Check, row: Row, text: str) -> float:
            return check.finish(check.start(row, episode := Episode([], 0, text)), row, episode)

        checks = (check for check in self._checks if not check.reads_episode)
        return any(paid(check, row, answer) > paid(check, row, other) for check in checks for row in rows)

    def modelled(self, rows: Sequence[Row], episodes: Sequence[Episode], *, continued: bool) -> list[float]:
        """Each episode's weighted sum of the reward models' scores.

        `continued` says that the answers go on from plain-text prompts, and so start with their own spacing.
        """
        totals = [0.0] * len(rows)
        for (weight, _), scorer in zip(self.sources, self.models, strict=True):
            gap = "" if continued or scorer.encoder.template else "\n\n"
            pairs = zip(rows, episodes, strict=True)
            texts = [scorer.encoder.whole(own.messages[:-1], gap + own.answer, row.tools) for row, own in pairs]
            limit = scorer.model.config.max_seq_len  # a longer text loses its start, and keeps the answer
            scores = scorer.score_tokens([tokens[-limit:] for tokens in texts])
            if not math.isfinite(sum(scores)):
                raise RewardError(f"{scorer.name} gives scores that are not finite. Train or download it again.")
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        return totals


def _model(name: str | Path) -> Source:
    if isinstance(name, str) and "/" not in name and not Path(name).is_dir():
        raise UserError(f"--reward {name} is not a folder, file.py:function, exact, number, json or regex:PATTERN.")
    return locate(name)


def _built_in(spec: re.Match[str], rows: list[Row]) -> Callable[[str, Row], float]:
    kind, column, pattern = spec.groups()
    if pattern:
        try:
            compiled = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise UserError(f"--reward {spec[0]}: the pattern is not valid ({error}).") from None
        return lambda answer, _: compiled.fullmatch(answer.strip()) is not None
    if kind is None:
        return lambda answer, _: is_json(answer)

    def expected(row: Row) -> str:
        value = lookup(row.record, column) if column else row.expected
        if isinstance(value, dict) and (inner := reference_column(value)):
            value = lookup(value, inner)
        if (reference := as_reference(value)) is None and value and kind == "exact":
            return json_as_written(value)
        return reference or ""

    for row in rows:
        if not expected(row).strip() or (kind == "number" and final_answer(expected(row)) is None):
            raise UserError(
                f"{row.place} has no {'answer' if kind == 'exact' else 'final number'} for --reward {spec[0]}. "
                f"Its columns are: {format_names(row.record)}. "
                f"Name one with --reward {kind}:COLUMN, or {kind}:COLUMN.KEY."
            )
    if kind == "exact":
        return lambda answer, row: same_text(answer, expected(row))
    return lambda answer, row: same_number(answer, expected(row))


def _from_file(path: Path, name: str) -> Callable[..., Any]:
    if not callable(function := run_file(path, "--reward").get(name)):
        raise UserError(f"--reward: {path} has no function {name}. Write def {name}(completion, row) -> float.")
    return function
