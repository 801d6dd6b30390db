"""The folder of a run: who may write it, and its record, run.json."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tutelage.errors import Changed, UserError
from tutelage.formats.files import check_version, holding, is_same, read_json, remove, remove_partial, write_json
from tutelage.formats.hf_model import check_weights
from tutelage.formats.hub import Source
from tutelage.options import FitOptions, FolderOptions, flag
from tutelage.parallel import world
from tutelage.train.checkpoints import Checkpoints

FORMAT_VERSION = 1
LOCK = ".lock"

# What a run writes, and so all that --overwrite deletes. config.json goes first: with it, a folder counts as a model.
_WRITTEN = (
    "config.json generation_config.json model.safetensors model-*-of-*.safetensors model.safetensors.index.json "
    "model.quantized.safetensors tokenizer.json tokenizer_config.json chat_template.jinja adapter checkpoints "
    "tensorboard corpus teacher metrics.jsonl report.html"
)
_LITTER = {LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".run.json.partial"}
# Options that a resumed run may change. Data is compared by its hashes, wherever it lies.
_FREE = {"out", "resume", "overwrite", "save_every", "keep", "tensorboard", "device", "eval_data"}
_FREE |= {"saver", "micro_batch", "memory", "compile", "dp", "zero", "tp", "pp"}


class RunFolder:
    def __init__(self, options: FolderOptions, model: str | None) -> None:
        """`model` is the one that the run starts from."""
        self.path = Path(options.out).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.record: dict[str, Any] = {}
        if world.leads():
            if model:
                self._keep_out_of(model)
            self._check(options)

    def _keep_out_of(self, model: str) -> None:
        if is_same(self.path, model):
            raise UserError(f"--out is the folder of {model}, which this run reads. Choose another folder.")

    def _check(self, options: FolderOptions) -> dict[str, Any]:
        """The record of an earlier run that has results here, if the options allow for one."""
        path = self.path
        earlier = read_json(path / "run.json")
        if earlier.get("made_by") != "tutelage":
            if path.is_file() or (path.exists() and {entry.name for entry in path.iterdir()} - _LITTER):
                raise UserError(f"{path} holds something else, and is never overwritten. Choose another --out.")
            return {}
        check_version(path / "run.json", earlier["format_version"], FORMAT_VERSION)
        worth_keeping = ["config.json", "teacher", *["corpus"] * options.resumes]
        if not (self.checkpoints.paths() or any((path / name).exists() for name in worth_keeping)):
            return {}
        if not (options.resumes or options.overwrite):
            cures = "--resume or --overwrite" if isinstance(options, FitOptions) else "--overwrite"
            raise UserError(f"{path} holds an earlier run. Add {cures}, or choose another --out.")
        return earlier

    @contextmanager
    def claimed(
        self, stage: str, options: FolderOptions, inputs: dict[str, Any], models: Sequence[Source]
    ) -> Iterator[None]:
        """Hold the folder for a run with these resolved options. `inputs` identifies the data.

        Nothing is written or deleted until all the models that the run reads are known to be there.
        """
        for source in models:
            self._keep_out_of(source.name)
            check_weights(source)
        inputs = inputs | {"models": {source.name: source.identity() for source in models}}
        with holding(self.path, self.path / LOCK):
            record = {"made_by": "tutelage", "format_version": FORMAT_VERSION, "stage": stage, "finished": False}
            record |= inputs | {"options": json.loads(json.dumps(vars(options), default=_name))}
            earlier = self._check(options)
            remove_partial(self.path)
            remove_partial(self.checkpoints.folder)
            if earlier and options.resumes:
                if differences := _differences(earlier, record) or _changed_weights(earlier, record, models):
                    raise Changed(
                        f"Cannot resume {self.path}: {'; '.join(differences)}. Undo that, or choose another --out."
                    )
                self.record = earlier | {"finished": earlier["finished"] and (self.path / "config.json").exists()}
            else:
                self._clear()
                self.update(**record)
            yield

    def update(self, **facts: Any) -> None:
        self.record |= facts
        if world.leads():
            write_json(self.path / "run.json", self.record)

    def _clear(self) -> None:
        for path in [path for pattern in _WRITTEN.split() for path in self.path.glob(pattern)]:
            remove(path)


def _name(value: object) -> str:
    """A path's or a function's, as it will be in another process."""
    return str(value) if isinstance(value, Path) else getattr(value, "__qualname__", type(value).__name__)


def _differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if earlier["stage"] != now["stage"]:
        return [f"it is a run of `tutelage {earlier['stage']}`"]
    differences = [
        f"{flag(name)} was {earlier['options'][name]} and is now {value}"
        for name, value in now["options"].items()
        if name not in _FREE and earlier["options"].get(name, value) != value
    ]
    for key in "data", "eval_data":
        if list(earlier[key].values()) != list(now[key].values()):
            differences.insert(
                0, f"the {key.replace('_', ' ')} is not that of before ({', '.join(earlier[key]) or 'none'})"
            )
    return differences


def _changed_weights(earlier: dict[str, Any], now: dict[str, Any], models: Sequence[Source]) -> list[str]:
    return [
        f"the weights of {source.name} have changed"
        for source in models
        if (then := earlier["models"].get(source.name, "")) != now["models"][source.name]
        and not source.unchanged_since(then)
    ]
