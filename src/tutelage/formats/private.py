"""The private folder beside a model's. It holds all that quotes a run's rows, so that the model's can be handed out."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tutelage.errors import UserError
from tutelage.formats.files import check_version, read_json, remove_all, write_json
from tutelage.formats.record import RECORD

FORMAT_VERSION = 1
REPORT, SAMPLES, STEP_SAMPLES, CACHE_OWNER = "report.html", "samples.json", "step_samples.jsonl", "cache.json"
TEXT_METRICS = "sample", "samples"  # the keys of a step's metrics that quote rows
_N = "[0-9]" * 5
# What a run computes once from its rows, and reads again on resuming.
TEACHER_CACHE = ["teacher/answers.jsonl", f"teacher/hidden-{_N}.safetensors"]
JUDGE_CACHE = "judgements.jsonl"
CORPUS_CACHE = [
    *(f"corpus/{split}{ending}" for split in ("train", "held") for ending in (".json", f"-{_N}.npy")),
    *(f"corpus/start/{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")),
    "corpus/start/model*.safetensors*",
]


def private_folder(out: Path) -> Path:
    """runs/desk.private for runs/desk. For a run inside another's folder, it lies in that one's private folder."""
    out = out.expanduser().resolve()
    for outer in reversed(out.parents):
        if (outer / RECORD).is_file() and (outer / "config.json").is_file():
            return _beside(_beside(outer) / out.relative_to(outer))
    return _beside(out)


def _beside(folder: Path) -> Path:
    return folder.parent / f"{folder.name}.private"


def make_private_folder(out: Path) -> Path:
    try:
        (private := private_folder(out)).mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):  # FAT and some network drives have no permissions
            private.chmod(0o700)
    except OSError as error:
        raise UserError(
            f"Could not make {private}, for the files that quote your rows: {error.strerror}. "
            f"Choose an --out inside a folder that can be written, such as {out / 'model'}."
        ) from None
    return private


def cache_owner(private: Path) -> str | None:
    return read_json(private / CACHE_OWNER).get("run_id")


def claim_cache(private: Path, run_id: str) -> None:
    """Delete any other run's cache."""
    if cache_owner(private) != run_id:
        remove_all(private, [CACHE_OWNER, STEP_SAMPLES, JUDGE_CACHE, *TEACHER_CACHE, *CORPUS_CACHE])
        write_json(private / CACHE_OWNER, {"format_version": FORMAT_VERSION, "run_id": run_id})


def write_samples(private: Path, run_id: str, quoting: dict[str, Any]) -> None:
    write_json(private / SAMPLES, {"format_version": FORMAT_VERSION, "run_id": run_id} | quoting)


def read_samples(private: Path, run_id: str) -> dict[str, Any] | None:
    """The keys of a run's verdict that quote rows, if they are here."""
    if (stored := read_json(private / SAMPLES)).get("run_id") != run_id:
        return None
    check_version(private / SAMPLES, stored["format_version"], FORMAT_VERSION)
    return stored


def split_metrics(line: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A step's metrics, split into its numbers and the samples that quote rows."""
    texts = {key: line[key] for key in TEXT_METRICS if key in line}
    return {key: value for key, value in line.items() if key not in texts}, texts and {"step": line["step"]} | texts
