"""Answers the queued batches, one at a time, on the engines that serve everyone else."""

import json
import logging
import time
import uuid
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

from tutelage.errors import UserError
from tutelage.formats.files import add_to_log, read_log, remove, write_log
from tutelage.server.background import Background
from tutelage.server.batches.input_file import Line, numbered_lines, validate
from tutelage.server.catalog import Catalog
from tutelage.server.errors import ApiError, as_api_error
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.generation import Generation

UNFINISHED = "validating", "in_progress", "cancelling"
IN_FLIGHT = 16  # requests at once: enough to batch well, and few enough to leave most slots to other clients
UPDATE_SECONDS = 0.5  # between updates of a batch's counts, which is also when a cancellation is noticed

_log = logging.getLogger("uvicorn.error")


def set_status(batch: Json, status: str) -> None:
    batch |= {"status": status, f"{status}_at": int(time.time())}


class BatchRunner(Background):
    """Each result is logged as it arrives, so after a restart only the requests that were in flight are repeated."""

    def __init__(self, workspace: Path, files: Files, generation: Generation) -> None:
        super().__init__()
        self.batches = Catalog(workspace / "batches", "batch_", "batch")
        self._files, self._generation = files, generation

    def work(self) -> bool:
        with self.batches.next_in_queue(UNFINISHED) as batch:
            if not batch:
                return False
            log, errors = self.batches.folder_of(batch) / "results.jsonl", []
            try:
                if batch["status"] == "validating":
                    self._validate(batch)
                    return True
                if batch["status"] == "in_progress":
                    self._answer(batch, log)
            except ApiError as error:  # the input file has been deleted
                errors = [{"code": "missing_file", "line": None, "message": str(error), "param": "input_file_id"}]
            if not self.closing.is_set():
                self._finish(batch, log, errors)
        return True

    def _input(self, batch: Json) -> Path:
        return self._files.path_of(self._files.get(batch["input_file_id"]))

    def _validate(self, batch: Json) -> None:
        total, errors = validate(self._input(batch), batch["endpoint"])
        with self.batches.edit(batch["id"]) as batch:
            if batch["status"] == "validating":
                set_status(batch, "failed" if errors else "in_progress")
                batch["errors"] = {"object": "list", "data": errors} if errors else None
                batch["request_counts"]["total"] = 0 if errors else total

    def _answer(self, batch: Json, log: Path) -> None:
        """Returns when every request has its result, the batch is cancelled, or the server is closing."""
        write_log(log, earlier := read_log(log))  # without a line that a crash cut short
        counts, answered = Counter(map(_outcome, earlier)), {result["custom_id"] for result in earlier}
        lines = (Line.parse(text) for _, text in numbered_lines(self._input(batch)))
        waiting = (line for line in lines if line.custom_id not in answered)
        running: dict[Future[Json], str] = {}
        updated = time.monotonic()
        try:
            while batch["status"] == "in_progress" and not self.closing.is_set():
                for line in islice(waiting, IN_FLIGHT - len(running)):
                    running[self._generation.submit(line.url, json.dumps(line.body).encode())] = line.custom_id
                if not running:
                    return
                for future in wait(running, UPDATE_SECONDS, FIRST_COMPLETED).done:
                    add_to_log(log, result := _result(running.pop(future), future))
                    counts[_outcome(result)] += 1
                if time.monotonic() - updated > UPDATE_SECONDS:
                    with self.batches.edit(batch["id"]) as batch:
                        batch["request_counts"] |= counts
                    updated = time.monotonic()
        finally:
            for future in running:
                future.cancel()

    def _finish(self, batch: Json, log: Path, errors: list[Json]) -> None:
        """The results become files, even of a batch that was cancelled or has failed."""
        results = read_log(log)
        with self.batches.edit(batch["id"]) as batch:
            for outcome, kind in ("completed", "output"), ("failed", "error"):
                chosen = [result for result in results if _outcome(result) == outcome]
                batch["request_counts"][outcome] = len(chosen)
                batch[f"{kind}_file_id"] = self._file_of(chosen, f"{batch['id']}_{kind}.jsonl") if chosen else None
            batch["errors"] = {"object": "list", "data": errors} if errors else None
            cancelled = batch["status"] in ("cancelling", "cancelled")
            set_status(batch, "cancelled" if cancelled else "failed" if errors else "completed")
        remove(log)  # so that deleting the files leaves no copy

    def _file_of(self, results: list[Json], name: str) -> str:
        with TemporaryFile() as lines:
            lines.writelines(f"{json.dumps(result)}\n".encode() for result in results)
            lines.seek(0)
            return self._files.add(lines, name, "batch_output")["id"]


def _result(custom_id: str, future: Future[Json]) -> Json:
    try:
        status, body = 200, future.result()
    except Exception as error:
        if not isinstance(error, ApiError | UserError):
            _log.exception("A request of a batch failed")
        status, body = (failure := as_api_error(error)).status, failure.body
    key = uuid.uuid4().hex
    response = {"status_code": status, "request_id": f"req_{key}", "body": body}
    return {"id": f"batch_req_{key}", "custom_id": custom_id, "response": response, "error": None}


def _outcome(result: Json) -> str:
    return "completed" if result["response"]["status_code"] == 200 else "failed"
