"""What `--reward` names, as one weighted sum."""

import math
import re
import reprlib
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from tutelage.data.names import format_names
from tutelage.data.nested import as_reference, lookup, reference_column
from tutelage.data.records import json_as_written
from tutelage.data.rows import Row
from tutelage.errors import RewardError, UserError
from tutelage.formats.hf_model import check_head
from tutelage.formats.hub import Source, locate
from tutelage.models.transformer import Transformer
from tutelage.rl.reward_model import RewardModel
from tutelage.rl.verifiers import final_answer, is_json, same_number, same_text

Check = Callable[[str, Row], float]

_WEIGHTED = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+))\s*\*\s*(.+)", re.DOTALL)
_FUNCTION = re.compile(r"(.+\.py)(?::(\w+))?")
_CHECK = re.compile(r"(exact|number)(?::(.+))?|json|regex:(.+)", re.DOTALL)


def anchored(spec: str, place: Callable[[str], str]) -> str:
    """A reward with `place` applied to the file or model that it names."""
    weight, name = (f"{found[1]}*", found[2]) if (found := _WEIGHTED.fullmatch(spec)) else ("", spec)
    if _CHECK.fullmatch(name):
        return spec
    path = found[1] if (found := _FUNCTION.fullmatch(name)) else name
    return weight + place(path) + name[len(path) :]


class Rewards:
    """A spec is a string as `--reward` takes it, a function, or a (weight, function or string) pair."""

    def __init__(self, specs: Sequence[Any], rows: list[Row]) -> None:
        """Checks that each reward can score these rows. Reward models wait for `load`."""
        self.checks: list[tuple[float, Check]] = []
        self.sources: list[tuple[float, Source]] = []
        self.models: list[RewardModel] = []
        for spec in specs:
            weight, spec = spec if isinstance(spec, tuple) else (1.0, spec)
            if isinstance(spec, str) and (found := _WEIGHTED.fullmatch(spec)):
                weight, spec = float(found[1]), found[2]
            if callable(spec):
                self.checks.append((weight, _guarded(spec)))
            elif found := _CHECK.fullmatch(str(spec)):
                self.checks.append((weight, _built_in(found, rows)))
            elif found := _FUNCTION.fullmatch(str(spec)):
                self.checks.append((weight, _guarded(_from_file(Path(found[1]).expanduser(), found[2] or "reward"))))
            else:
                self.sources.append((weight, _reward_model(spec)))

    def load(self, base: Transformer | None = None, *, mapped: bool = False) -> list[Transformer]:
        """Load the reward models, sharing what they can with `base`. The caller sets their precision and device."""
        self.models = [RewardModel(source, base, mapped) for _, source in self.sources]
        return [scorer.model for scorer in self.models]

    def __call__(self, rows: Sequence[Row], answers: Sequence[str], *, continued: bool) -> list[float]:
        """`continued` says that the answers go on from plain-text prompts, and so start with their own spacing."""
        pairs = list(zip(rows, answers, strict=True))
        totals = [math.fsum(weight * check(answer, row) for weight, check in self.checks) for row, answer in pairs]
        for (weight, _), scorer in zip(self.sources, self.models, strict=True):
            gap = "" if continued or scorer.encoder.template else "\n\n"
            texts = [scorer.encoder.whole(row.messages, gap + answer, row.tools) for row, answer in pairs]
            limit = scorer.model.config.max_seq_len  # a longer text loses its start, and keeps the answer
            scores = scorer.score_tokens([tokens[-limit:] for tokens in texts])
            if not math.isfinite(sum(scores)):
                raise RewardError(f"{scorer.name} gives scores that are not finite. Train or download it again.")
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        return totals


def _reward_model(name: str | Path) -> Source:
    if isinstance(name, str) and "/" not in name and not Path(name).is_dir():
        raise UserError(f"--reward {name} is not a folder, file.py:function, exact, number, json or regex:PATTERN.")
    check_head(source := locate(name), scalar=True)
    return source


def _built_in(spec: re.Match[str], rows: list[Row]) -> Check:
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
    if not path.is_file():
        raise UserError(f"--reward: there is no file {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(folder)
    try:
        function = runpy.run_path(str(path), run_name=path.stem).get(name)
    except Exception as error:  # the user's program may fail in any way
        raise UserError(f"--reward: {path} raised {_described(error)}.") from error
    if not callable(function):
        raise UserError(f"--reward: {path} has no function {name}. Write def {name}(completion, row) -> float.")
    return function


def _guarded(function: Callable[..., Any]) -> Check:
    def check(answer: str, row: Row) -> float:
        try:
            value = function(answer, deepcopy(row.record))
            if hasattr(value, "__float__") and math.isfinite(value):
                return float(value)
            fault, cause = f"returned {reprlib.repr(value)}", None
        except Exception as error:
            fault, cause = f"raised {_described(error)}", error
        name = getattr(function, "__name__", "")
        raise RewardError(
            f"{row.place}: the reward function {name} {fault} for the answer {reprlib.repr(answer)}."
        ) from cause

    return check


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = isinstance(error, SyntaxError) or frame.filename == __file__
    return f"{type(error).__name__} ({error})" + ("" if is_ours else f" at {Path(frame.filename).name}:{frame.lineno}")
