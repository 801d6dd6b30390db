"""The private folder beside a model's. It holds all that quotes a run's rows, so that the model's can be handed out."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tutelage.errors import UserError
from tutelage.formats.files import (
    check_version,
    link,
    matching,
    read_json,
    read_log,
    remove,
    remove_all,
    write_json,
    write_log,
    write_text,
)

FORMAT_VERSION = 1
REPORT, SAMPLES, STEP_SAMPLES, CACHE_OWNER = "report.html", "samples.json", "step_samples.jsonl", "cache.json"
TEXT_METRICS = "sample", "samples"  # the keys of a step's metrics that quote rows
_N = "[0-9]" * 5
CACHES = {  # what a stage computes once from its rows, and reads again on resuming
    "distill": ["teacher/answers.jsonl", f"teacher/hidden-{_N}.safetensors"],
    "pretrain": [
        *(f"corpus/{split}{ending}" for split in ("train", "held") for ending in (".json", f"-{_N}.npy")),
        *(f"corpus/start/{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")),
        "corpus/start/model*.safetensors*",
    ],
}
_ANSWERS = re.compile(r"<h2>Answers .*?(?=<h2>|</html>)", re.DOTALL)  # rows are escaped, so they hold no tags


def private_folder(out: Path) -> Path:
    """runs/desk.private for runs/desk. For a run inside another's folder, it lies in that one's private folder."""
    out = out.expanduser().resolve()
    for outer in reversed(out.parents):
        if (outer / "run.json").is_file() and (outer / "config.json").is_file():
            out = outer.with_name(f"{outer.name}.private") / out.relative_to(outer)
            break
    return out.parent / f"{out.name}.private"


def make_private_folder(out: Path) -> Path:
    try:
        (private := private_folder(out)).mkdir(0o700, parents=True, exist_ok=True)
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
        remove_all(private, [CACHE_OWNER, STEP_SAMPLES, *(name for names in CACHES.values() for name in names)])
        write_json(private / CACHE_OWNER, {"format_version": FORMAT_VERSION, "run_id": run_id})


def write_samples(private: Path, run_id: str, samples: list[dict[str, Any]]) -> None:
    write_json(private / SAMPLES, {"format_version": FORMAT_VERSION, "run_id": run_id, "samples": samples})


def read_samples(private: Path, run_id: str) -> list[dict[str, Any]] | None:
    """The held-out rows and answers behind a run's verdict, if they are here."""
    if (stored := read_json(private / SAMPLES)).get("run_id") != run_id:
        return None
    check_version(private / SAMPLES, stored["format_version"], FORMAT_VERSION)
    return stored["samples"]


def split_metrics(line: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A step's figures, and its texts."""
    texts = {key: line[key] for key in TEXT_METRICS if key in line}
    return {key: value for key, value in line.items() if key not in texts}, texts and {"step": line["step"]} | texts


def move_rows_out(out: Path) -> None:
    """Upgrade a run with no `run_id`, which kept its rows in the model's folder. It can be repeated after a crash."""
    record = read_json(out / "run.json")
    if record.get("made_by") != "tutelage" or "run_id" in record or record["stage"] == "quantize":
        return
    private, run_id = make_private_folder(out), hashlib.sha256((out / "run.json").read_bytes()).hexdigest()[:32]
    claim_cache(private, run_id)
    for path in matching(out, cache := CACHES.get(record["stage"], [])):
        remove(moved := private / path.relative_to(out))
        link(path, moved)
    remove_all(out, cache)
    lines = list(map(split_metrics, read_log(out / "metrics.jsonl")))
    if any(texts for _, texts in lines):
        write_log(private / STEP_SAMPLES, [texts for _, texts in lines if texts])
        write_log(out / "metrics.jsonl", [figures for figures, _ in lines])
    if (out / REPORT).is_file() and _ANSWERS.search(page := (out / REPORT).read_text("utf-8")):
        write_text(private / REPORT, page)
        write_text(out / REPORT, _ANSWERS.sub("", page))
    if verdict := record.get("verdict"):
        write_samples(private, run_id, verdict["samples"])
        verdict["samples"] = []
    for path in matching(out, ["tensorboard/events.out.tfevents.*[0-9]"] * bool(record["options"].get("tensorboard"))):
        path.rename(f"{path}.tutelage")
    write_json(out / "run.json", record | {"run_id": run_id})


def forget_rows(out: Path) -> None:
    """Erase the rows that a run's report and samples quote. Its figures stay."""
    move_rows_out(out)
    remove_all(private_folder(out), [REPORT, SAMPLES, STEP_SAMPLES])
