"""A job's folder: the command's run and output, and the events that are made of them."""

import json
import time
from pathlib import Path

from tutelage.evals.report import EvalReport
from tutelage.formats import private
from tutelage.formats.files import add_to_log, read_log, write_log
from tutelage.formats.record import Record, read_record
from tutelage.server.catalog import Catalog
from tutelage.server.exchange import Json
from tutelage.train.run import METRICS

_ERROR = "tutelage: "  # how the command starts its last message, if it fails for a reason that a user can mend


def job_catalog(workspace: Path) -> Catalog:
    return Catalog(workspace / "jobs", "ftjob-", "fine-tuning job")


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.out, self.output, self._events = path / "model", path / "output.log", path / "events.jsonl"
        self._lines_read = self._last_step = 0

    @property
    def record(self) -> Record:
        return read_record(self.out)

    def events(self) -> list[Json]:
        """Oldest first."""
        head = {"object": "fine_tuning.job.event"}
        return [{"id": f"ftevent-{index:08}"} | head | event for index, event in enumerate(read_log(self._events))]

    def add_event(self, message: str, level: str = "info", kind: str = "message", data: Json | None = None) -> None:
        event = {"created_at": int(time.time()), "level": level, "type": kind, "message": message, "data": data or {}}
        add_to_log(self._events, event)

    def resume_events(self) -> None:
        """Find where an earlier server stopped making events."""
        write_log(self._events, events := read_log(self._events))  # without a line that a crash cut short
        self._lines_read = max((event["data"].get("line", 0) for event in events), default=0)
        self._last_step = max((event["data"].get("step", 0) for event in events), default=0)

    def collect_events(self) -> None:
        """Make an event of each new line of output, and of each new step. A step that is taken again gets none."""
        for line in _lines(self.output)[self._lines_read :]:
            self._lines_read += 1
            if line.strip():
                self.add_event(line.rstrip(), data={"line": self._lines_read})
        steps = list(map(json.loads, _lines(self.out / METRICS)[self._last_step :]))
        total = self.record["options"]["steps"] if steps else None
        for metrics in steps:
            self._last_step, loss = metrics["step"], metrics["loss"]
            data = {"step": self._last_step, "total_steps": total, "train_loss": loss, "seconds": metrics["seconds"]}
            data |= {"valid_loss": metrics["eval_loss"]} if "eval_loss" in metrics else {}
            shown = "not finite" if loss is None else f"{loss:.3f}"
            self.add_event(f"Step {self._last_step}/{total}: training loss={shown}", kind="metrics", data=data)

    def verdict(self) -> EvalReport | None:
        """With the sample answers and the mistakes, which run.json leaves out."""
        if not (verdict := (record := self.record)["verdict"]):
            return None
        samples = private.read_samples(private.private_folder(self.out), record["run_id"])
        return EvalReport.from_json(verdict | (samples or {}))

    def add_verdict(self) -> None:
        if report := self.verdict():
            self.add_event(str(report), data={"verdict": report.as_json() | {"headline": report.headline}})

    def failure(self, status: int) -> str:
        """Why the command ended with this exit status."""
        _, found, reason = "\n".join(["", *_lines(self.output)]).rpartition(f"\n{_ERROR}")
        if found and status > 0:
            return reason
        hint = "It was killed, as happens when memory runs out." if status < 0 else "Its events have the cause."
        return f"Training ended with status {status}. {hint}"


def _lines(path: Path) -> list[str]:
    """The lines that are complete."""
    return path.read_text("utf-8", errors="replace").split("\n")[:-1] if path.exists() else []
