"""A run's folder: who may write it, its record (run.json), and how it replaces an earlier run.

An overwriting run works in a staging subfolder, and the earlier run is untouched until the new model is whole.
"""

import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tutelage.console import Reporter
from tutelage.distributed import world
from tutelage.errors import Changed, UserError
from tutelage.formats import files, private, version_1
from tutelage.formats.files import STAGING
from tutelage.formats.hf_model import check_weights
from tutelage.formats.hub import DRAFT_NGRAMS, Source
from tutelage.formats.record import FORMAT_VERSION, RECORD, Record, read_record
from tutelage.options import FitOptions, FolderOptions, flag
from tutelage.train import checkpoints

LOCK = ".lock"
EVENTS_SUFFIX = ".tutelage"  # tells our TensorBoard files from other programs'

_TEXT_FILES = "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", DRAFT_NGRAMS
_WEIGHTS = "model.safetensors", "model-{0}-of-{0}.safetensors".format("[0-9]" * 5), "model.safetensors.index.json"
_LITTER = {LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".run.json.partial"}
# Options that a resumed run may change. Data is compared by its hashes, wherever it is stored.
_FREE = {"out", "resume", "overwrite", "save_every", "keep", "tensorboard", "device", "eval_data"}
_FREE |= {"saver", "micro_batch", "memory", "compile", "dp", "zero", "tp", "pp"}


def latest_record(out: Path) -> Record:
    """The record of the last run that was started in a folder, even if it has not yet replaced an earlier one."""
    return read_record(out / STAGING) or read_record(out)


class RunFolder:
    """`out` is --out. `path` is where the run writes now: `out`, or until `publish` its staging subfolder."""

    def __init__(
        self, options: FolderOptions, model: str | None, check_replaceable: Callable[[Path], None], reporter: Reporter
    ) -> None:
        """`model` is the starting model. `check_replaceable` raises if the model in a folder is still needed."""
        self.out = self.path = Path(options.out).expanduser()
        self.private = private.private_folder(self.out)
        self.record: Record = {}
        self.reporter = reporter
        self._staging, self._check_replaceable = self.out / STAGING, check_replaceable
        if world.is_main_process():
            if model:
                self._check_not_read(model)
            self._check_options(options)

    @property
    def checkpoints(self) -> checkpoints.Checkpoints:
        return checkpoints.Checkpoints(self.path / "checkpoints")

    @contextmanager
    def claimed(self, stage: str, options: FolderOptions, inputs: Record, models: Sequence[Source]) -> Iterator[None]:
        """Lock the folder for a run with these resolved options. `inputs` identifies the data.

        Nothing is written or deleted until all the models that the run reads are known to be whole.
        """
        for source in models:
            for each in source.lineage:
                self._check_not_read(each.name)
            check_weights(source)
        record = {"made_by": "tutelage", "format_version": FORMAT_VERSION, "stage": stage, "finished": False}
        record |= inputs | {"run_id": uuid.uuid4().hex, "models": {source.name: source.identity() for source in models}}
        record |= {"options": json.loads(json.dumps(vars(options), default=_name))}
        with files.locked(self.out, self.out / LOCK):
            self._check_options(options)
            if not read_record(self._staging):  # a run was killed before it wrote its record
                files.remove(self._staging)
            elif _has_model(self._staging) and not _has_model(self.out):  # `publish` was interrupted
                self._swap()
            if not (options.resumes and self._resume(record, models)):
                self._start(record)
            yield

    def update(self, **facts: Any) -> None:
        self.record |= facts
        if world.is_main_process():
            files.write_json(self.path / RECORD, self.record)

    def publish(self) -> None:
        """Put the saved model in the place of the earlier run, if there is one."""
        self.update(format_version=FORMAT_VERSION)  # an older run may have been resumed
        if self.path != self.out:
            self._check_replaceable(self.out)
            self._swap()
            self.path = self.out

    def _check_not_read(self, model: str) -> None:
        if files.is_same(self.out, model):
            raise UserError(f"--out is the folder of {model}, which this run reads. Choose another folder.")

    def _check_options(self, options: FolderOptions) -> None:
        out = self.out
        if not read_record(out):
            if out.is_file() or (out.exists() and {entry.name for entry in out.iterdir()} - _LITTER):
                raise UserError(f"{out} holds something else, and is never overwritten. Choose another --out.")
        elif self._has_results() and not (options.resumes or options.overwrite):
            cures = "--resume or --overwrite" if isinstance(options, FitOptions) else "--overwrite"
            raise UserError(f"{out} holds an earlier run. Add {cures}, or choose another --out.")

    def _has_results(self) -> bool:
        """Whether an earlier run left a model, a checkpoint, or a teacher's answers, which may have been paid for."""
        if not (earlier := read_record(self.out)):
            return False
        saved = files.matching(self.out, ["config.json", f"checkpoints/{checkpoints.PATTERN}", f"{STAGING}/{RECORD}"])
        cache = self.private if private.cache_owner(self.private) == earlier.get("run_id", "") else self.out
        return bool(saved or files.matching(cache, private.TEACHER_CACHE))

    def _resume(self, record: Record, models: Sequence[Source]) -> bool:
        """Resume the staged run or else the one in --out, whichever has these inputs and options."""
        refusals = []
        for path in self._staging, self.out:
            if not (earlier := read_record(path)):
                continue
            if differences := _differences(earlier, record, models):
                refusals.append("; ".join(differences))
                continue
            version_1.move_rows_out(path)
            files.remove_partial(path, _written(earlier))
            self.path, self.record = path, read_record(path)
            self.record["finished"] &= _has_model(path)
            return True
        if self._has_results():
            raise Changed(f"Cannot resume {self.out}: {refusals[0]}. Undo that, or choose another --out.")
        return False

    def _start(self, record: Record) -> None:
        earlier = read_record(self.out)
        ours = files.matching(self.out, _written(earlier))
        if theirs := [path for path in files.matching(self.out, _written(record)) if path not in ours]:
            raise UserError(f"{theirs[0]} is not the earlier run's, and this one would replace it. Move it away.")
        if self._has_results():
            self._check_replaceable(self.out)
            files.remove(self._staging)
            self.path = self._staging
        else:
            self._clear(earlier)
        self.update(**record)

    def _clear(self, earlier: Record) -> None:
        files.remove_all(self.out, _written(earlier))
        files.remove_all(self.private, [private.REPORT, private.SAMPLES] * bool(earlier))

    def _swap(self) -> None:
        """Move the staged run into --out. Until that is done, `locate` loads the staged model, which stays whole."""
        record = read_record(self._staging)
        self._clear(read_record(self.out))
        files.write_json(self.out / RECORD, record)
        for path in reversed(files.matching(self._staging, _written(record))):
            files.link(path, self.out / path.relative_to(self._staging))
        files.remove(self._staging)


def _has_model(folder: Path) -> bool:
    return (folder / "config.json").exists()


def _written(record: Record) -> list[str]:
    """Patterns for the files that a run writes, and so for all that --overwrite deletes.

    config.json marks a whole model, so it is first to be deleted and last to be written.
    """
    if not record:
        return []
    if "full" not in record["options"]:  # it trains nothing, and only quantizes
        return ["config.json", *_TEXT_FILES, "model.quantized.safetensors"]
    names = ["config.json", *_TEXT_FILES, *_WEIGHTS, "metrics.jsonl", "report.html"]
    names += [f"checkpoints/{checkpoints.PATTERN}", f"tensorboard/events.out.tfevents.*{EVENTS_SUFFIX}"]
    if not (record["options"]["full"] or record["options"].get("student_layers")):
        names += [f"adapter/{name}" for name in ("adapter_config.json", "adapter_model.safetensors", *_TEXT_FILES)]
    return names + version_1.extra_files(record)


def _name(value: object) -> str:
    """A path or a function, as text that is the same in every process."""
    return str(value) if isinstance(value, Path) else getattr(value, "__qualname__", type(value).__name__)


def _differences(earlier: Record, now: Record, models: Sequence[Source]) -> list[str]:
    """The reasons why the run `now` cannot resume the earlier one."""
    if earlier["stage"] != now["stage"]:
        return [f"it is a run of `tutelage {earlier['stage']}`"]
    data = [
        f"the {key.replace('_', ' ')} is not that of before ({', '.join(earlier[key]) or 'none'})"
        for key in ("eval_data", "data")
        if list(earlier[key].values()) != list(now[key].values())
    ]
    options = [
        f"{flag(name)} was {earlier['options'][name]} and is now {value}"
        for name, value in now["options"].items()
        if name not in _FREE and earlier["options"].get(name, value) != value
    ]
    return data + options or [
        f"the weights of {source.name} have changed"
        for source in models
        if (then := earlier["models"].get(source.name, "")) != now["models"][source.name]
        and not source.unchanged_since(then)
    ]
