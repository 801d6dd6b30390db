"""Runs the queued jobs, one at a time, and puts their models in service."""

import logging
import signal
import time
from pathlib import Path

import psutil

from tutelage.errors import UserError
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate
from tutelage.methods.defaults import resolve
from tutelage.options import Device, flag
from tutelage.server.background import Background
from tutelage.server.errors import ApiError, as_api_error
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.jobs import process
from tutelage.server.jobs.folder import JobFolder, job_catalog
from tutelage.server.jobs.request import STAGES
from tutelage.server.tuned import TunedModels
from tutelage.train.run import read_metrics

UNFINISHED = "queued", "running"
POLL_SECONDS = 0.5
# Exit statuses after a request to stop, such as a service manager sends to all of a service's processes.
_INTERRUPTED = 130, -signal.SIGINT, -signal.SIGTERM

_log = logging.getLogger("uvicorn.error")


class JobRunner(Background):
    def __init__(self, workspace: Path, files: Files, tuned: TunedModels, device: Device) -> None:
        super().__init__()
        self.jobs = job_catalog(workspace)
        self._files, self._tuned, self._device = files, tuned, device

    def folder_of(self, job: Json) -> JobFolder:
        return JobFolder(self.jobs.folder_of(job))

    def end(self, job: Json, status: str, message: str) -> None:
        """Finish a job that is being edited. The event comes first, so whoever sees the status has all the events."""
        self.folder_of(job).add_event(message, "error" if status == "failed" else "info")
        job |= {"status": status, "finished_at": int(time.time())}

    def work(self) -> bool:
        with self.jobs.next_in_queue(UNFINISHED) as job:
            if not job:
                return False
            try:
                if self._train(job, folder := self.folder_of(job)):
                    self._succeed(job, folder)
            except Exception as error:  # one job's failure must not hold up the queue
                if not isinstance(error, UserError | ApiError):
                    _log.exception("%s failed", job["id"])
                self._fail(job, str(as_api_error(error)))
        return True

    def _train(self, job: Json, folder: JobFolder) -> bool:
        """False if the job was cancelled, or the server is closing."""
        with self.jobs.edit(job["id"]):
            folder.resume_events()
        orphan = process.find(job["internal"].get("pid"), folder.out)  # of a server that was killed
        if orphan and not self._follow(job, folder, orphan):
            return False
        while not folder.record.get("finished"):
            arguments = self._arguments(job, folder)
            with self.jobs.edit(job["id"]) as job:
                if job["status"] not in UNFINISHED or self.closing.is_set():
                    return False
                folder.add_event("The job has started." if job["status"] == "queued" else "The job is resuming.")
                child = process.start(arguments, folder.output)
                job["status"], job["internal"]["pid"] = "running", child.pid
            ended, status = self._follow(job, folder, psutil.Process(child.pid)), child.wait()
            if not ended:
                return False
            if status not in _INTERRUPTED and not folder.record.get("finished"):
                raise UserError(folder.failure(status))
        folder.collect_events()
        return True

    def _follow(self, job: Json, folder: JobFolder, trainer: psutil.Process) -> bool:
        """Make events until the process ends. False if it had to be stopped."""
        try:
            while process.is_alive(trainer):
                if self.closing.wait(POLL_SECONDS) or self.jobs.get(job["id"])["status"] not in UNFINISHED:
                    return False
                folder.collect_events()
            folder.collect_events()
            return True
        finally:
            if process.is_alive(trainer):
                process.stop(trainer, save=self.closing.is_set())

    def _arguments(self, job: Json, folder: JobFolder) -> list[str]:
        stage, base = STAGES[job["method"]["type"]], job["internal"]["base"]
        options = job["internal"]["options"] | {"model": base, "out": folder.out, "device": self._device}
        if (multiplier := job["hyperparameters"]["learning_rate_multiplier"]) != "auto":
            usual = resolve(stage, stage.options(**options), load_config(locate(base)), examples=1)
            options["lr"] = multiplier * usual.lr
        if job["validation_file"]:
            options["eval_data"] = self._files.path_of(self._files.get(job["validation_file"]))
        data = self._files.path_of(self._files.get(job["training_file"]))
        # Joined to its flag, a value is never read as another flag.
        return [stage.name, str(data), "--resume", *(f"{flag(name)}={value}" for name, value in options.items())]

    def _succeed(self, job: Json, folder: JobFolder) -> None:
        """The model is loaded before the status changes, so that its first answer does not wait."""
        self._tuned.add(name := job["internal"]["name"], folder.out, job["internal"]["base"])
        try:
            self._tuned.get(name)
        except UserError as error:
            folder.add_event(f"The model is saved, but this server cannot load it: {error}", "warn")
        with self.jobs.edit(job["id"]) as job:
            if job["status"] not in UNFINISHED:
                self._tuned.remove(name)
                return
            job |= {"fine_tuned_model": name, "trained_tokens": sum(s["tokens"] for s in read_metrics(folder.out))}
            folder.add_verdict()
            self.end(job, "succeeded", f"The job has succeeded. Its model is {name}.")

    def _fail(self, job: Json, reason: str) -> None:
        self._tuned.remove(job["internal"]["name"])
        with self.jobs.edit(job["id"]) as job:
            if job["status"] in UNFINISHED:
                job["error"] = {"code": "training_failed", "message": reason, "param": None}
                self.end(job, "failed", f"The job has failed. {reason}")
