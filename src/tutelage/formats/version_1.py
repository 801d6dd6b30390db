"""Opens run folders of format version 1, which had no private folder and no `run_id`."""

import hashlib
import re
from pathlib import Path
from typing import Any

from tutelage.formats import files, private
from tutelage.formats.hub import Source, cached_file
from tutelage.formats.record import RECORD, Record, read_record

_ANSWERS = re.compile(r"<h2>Answers .*?(?=<h2>|</html>)", re.DOTALL)  # rows are escaped, so they hold no tags


def extra_files(record: Record) -> list[str]:
    """Patterns for a run's cache and TensorBoard files, until `move_rows_out` has moved and renamed them."""
    return [] if "run_id" in record else _cache(record) + _events(record)


def move_rows_out(out: Path) -> None:
    """Move all that quotes a run's rows to its private folder. It can be repeated after a crash."""
    record = read_record(out)
    if not record or "run_id" in record or record["stage"] == "quantize":
        return
    folder, run_id = private.make_private_folder(out), hashlib.sha256((out / RECORD).read_bytes()).hexdigest()[:32]
    private.claim_cache(folder, run_id)
    for path in files.matching(out, _cache(record)):
        files.remove(moved := folder / path.relative_to(out))
        files.link(path, moved)
    files.remove_all(out, _cache(record))
    lines = list(map(private.split_metrics, files.read_log(out / "metrics.jsonl")))
    if any(texts for _, texts in lines):
        files.write_log(folder / private.STEP_SAMPLES, [texts for _, texts in lines if texts])
        files.write_log(out / "metrics.jsonl", [figures for figures, _ in lines])
    if (report := out / private.REPORT).is_file() and _ANSWERS.search(page := report.read_text("utf-8")):
        files.write_text(folder / private.REPORT, page)
        files.write_text(report, _ANSWERS.sub("", page))
    if verdict := record.get("verdict"):
        private.write_samples(folder, run_id, {"samples": verdict["samples"]})
        verdict["samples"] = []
    for path in files.matching(out, _events(record)):
        path.rename(f"{path}.tutelage")
    files.write_json(out / RECORD, record | {"run_id": run_id})


def inherited_sampling(source: Source, settings: set[str]) -> float | None:
    """The temperature that a run was evaluated at, if its generation_config.json has its base's `settings`.

    Version 1 copied that file, so only run.json tells how the model was evaluated. A file that differs was edited.
    """
    if not (run := _record(source)):
        return None
    base, revision = next(iter(run["models"].items()), ("", ""))
    own, inherited = (
        {name: value for name, value in files.read_json(path).items() if name in settings}
        for path in (source.file("generation_config.json"), cached_file(base, revision, "generation_config.json"))
    )
    if own and own != inherited:
        return None
    if run["stage"] == "quantize":
        return inherited_sampling(Source(base, Path(base)), settings)
    return run["options"]["temperature"] if run["stage"] in ("ppo", "grpo") else float(run["stage"] == "pretrain")


def adapter_facts(source: Source) -> dict[str, Any]:
    """A reward model's shift, which version 1 wrote only to the config.json of the merged model."""
    config = files.read_json(source.folder.parent / "config.json") if _record(source) else {}
    return {"reward_shift": config["reward_shift"]} if "reward_shift" in config else {}


def _record(source: Source) -> Record:
    """The version 1 run that wrote a model, or the adapter/ inside its folder."""
    run = read_record(source.folder.parent if source.base and source.folder.name == "adapter" else source.folder)
    return run if run.get("format_version") == 1 else {}


def _cache(record: Record) -> list[str]:
    return {"distill": private.TEACHER_CACHE, "pretrain": private.CORPUS_CACHE}.get(record["stage"], [])


def _events(record: Record) -> list[str]:
    return ["tensorboard/events.out.tfevents.*[0-9]"] if record["options"].get("tensorboard") else []
