"""A recipe file: a TOML table for each stage, run in order, each starting from what the earlier ones made."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tutelage.console import Reporter
from tutelage.data.hub import exists, on_hub
from tutelage.errors import Changed, UserError
from tutelage.methods.job import Result
from tutelage.methods.stages import STAGES, Stage
from tutelage.options import (
    TrainOptions,
)
from tutelage.rl.rewards import anchored
from tutelage.rl.toolbox import anchored_tools
from tutelage.train.run import check_tensorboard


@dataclass(frozen=True)
class _Step:
    name: str
    stage: Stage
    data: list[Path]
    options: TrainOptions


def run(recipe: Path, out: str | Path | None, overwrite: bool, reporter: Reporter) -> Iterator[tuple[str, Result]]:
    """Each table's name and result. The whole file is checked before any stage starts."""
    for step in _Recipe(recipe.expanduser(), out).steps():
        reporter.say(f"\n[{step.name}]")
        try:
            result = step.stage.train(step.data, replace(step.options, resume=True), reporter)
        except Changed as error:
            if not overwrite:
                raise Changed(f"{error}\n`tutelage run --overwrite` trains the stages that changed again.") from None
            result = step.stage.train(step.data, replace(step.options, overwrite=True), reporter)
        yield step.name, result


class _Recipe:
    """Keys above the first table apply to each stage that has such an option. Paths start from the file's folder."""

    def __init__(self, path: Path, out: str | Path | None) -> None:
        try:
            document = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            backslash = " Put a Windows path in 'single quotes'." * any(word in str(error) for word in ("hex", "'\\'"))
            raise UserError(f"{path} cannot be read as TOML in UTF-8: {error}.{backslash}") from None
        self._path = path
        self._tables = {name: table for name, table in document.items() if isinstance(table, dict)}
        self._common = {key.replace("-", "_"): value for key, value in document.items() if key not in self._tables}
        written = self._common.pop("out", None)
        self._root = Path(out or (self._beside(written) if written else Path("runs", path.stem))).expanduser().resolve()
        self._latest: dict[str, Any] = {}  # the model and the reward model that a stage starts from
        if "model" in self._common:
            self._latest["model"] = self._common.pop("model")
        self._made: dict[str, str] = {}

    def steps(self) -> list[_Step]:
        if not self._tables:
            raise UserError(f'{self._path} has no stage. Add a table such as [sft], with data = "train.csv".')
        steps = []
        for name, table in self._tables.items():
            try:
                steps.append(self._step(name, {key.replace("-", "_"): value for key, value in table.items()}))
            except UserError as error:
                raise UserError(f"{self._path}, [{name}]: {error}") from None
        if unused := set(self._common) - {"data", *(key for step in steps for key in vars(step.options))}:
            raise UserError(f"{self._path}: no stage has the option {min(unused)}.")
        return steps

    def _step(self, name: str, table: dict[str, Any]) -> _Step:
        named = table.pop("stage", name)
        if not (stage := STAGES.get(str(named))):
            raise UserError(
                f"{named!r} is not a stage. Name the table, or set its stage, to one of {', '.join(STAGES)}."
            )
        if fixed := {"resume", "overwrite"} & {*table, *self._common}:
            raise UserError(f"a recipe always resumes. Leave out {min(fixed)}.")
        known = {"data", *(field.name for field in fields(stage.options))}
        shared = known - {"teacher", "teacher_model"} if "documents" in known else known  # it would be another teacher
        given = {key: value for key, value in (self._latest | self._common).items() if key in shared} | table
        if not (data := [self._beside(file) for file in _listed(given.pop("data", []))]):
            raise UserError("it needs data.")
        if missing := [file for file in data if not exists(file)]:
            raise UserError(f"there is no file {missing[0]}.")

        if "student_layers" in given and "model" not in table:  # the student is made from the teacher
            given.pop("model", None)
        given |= {key: self._model(given[key]) for key in ("model", "teacher") if key in given}
        given["out"] = self._beside(given["out"]) if "out" in given else self._root / name
        if "eval_data" in given:
            given["eval_data"] = self._beside(given["eval_data"])
        if "documents" in given:
            given["documents"] = list(map(self._beside, _listed(given["documents"])))
        if "reward" in given:
            given["reward"] = [anchored(str(spec), self._model) for spec in _listed(given["reward"])]
        if "tools" in given:
            given["tools"] = [anchored_tools(str(spec), self._model) for spec in _listed(given["tools"])]
        self._made[name] = self._latest["reward" if stage.scalar else "model"] = str(given["out"])
        check_tensorboard(options := stage.options.of(given))
        return _Step(name, stage, data, options)

    def _beside(self, path: object) -> Path:
        return Path(str(path)) if on_hub(path) else (self._path.parent / Path(str(path)).expanduser()).resolve()

    def _model(self, name: object) -> str:
        """An earlier table's result, a path that exists, or else a name on Hugging Face."""
        return self._made.get(str(name)) or str(self._beside(name) if self._beside(name).exists() else name)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
