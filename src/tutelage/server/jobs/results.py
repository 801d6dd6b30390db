"""What can be done with a job that has succeeded: read its verdict, promote its model, or download it."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Annotated
from zipfile import ZipFile

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse

from tutelage.feedback.promotions import Promotions
from tutelage.formats.files import writing
from tutelage.formats.hub import locate
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Json
from tutelage.server.jobs.runner import JobRunner
from tutelage.server.models import ServedModels
from tutelage.workflows.push import publishable_files


def result_routes(runner: JobRunner, models: ServedModels) -> APIRouter:
    """These routes are not OpenAI's."""
    router, promotions = APIRouter(), Promotions(models.workspace)

    def succeeded(key: str) -> Json:
        if not (job := runner.jobs.get(key))["fine_tuned_model"]:
            raise ApiError(409, f"{key} has made no model: its status is {job['status']}.")
        return job

    Succeeded = Annotated[Json, Depends(succeeded)]

    def promoted() -> list[str]:
        """The ids of the jobs whose models are promoted, oldest first. Any other promotion gives some other name."""
        return [Path(promotion.new).parent.name for promotion in promotions.standing()]

    @router.get("/verdict")
    def verdict(job: Succeeded) -> Json:
        if not (report := runner.folder_of(job).verdict()):
            raise ApiError(404, f"{job['id']} has no verdict. Its events say why.", code="no_verdict")
        report = replace(report, model="The tuned model", against="the starting model")
        return {
            "outcome": report.outcome,
            "task": report.task,
            "headline": report.headline,
            "summary": report.summary,
            "tables": list(filter(None, [report.table(), report.rivals_table()])),
            "notes": report.notes(),
            "samples": list(map(asdict, report.samples)),
            "mistakes": list(map(asdict, report.mistakes)),
        }

    @router.get("/promotion")
    def promotion(job: Succeeded) -> Json:
        """`replaces` names the model whose place this one would take."""
        standing, current = promoted(), models.to_replace(job["model"])
        state = "latest" if standing[-1:] == [job["id"]] else "earlier" if job["id"] in standing else None
        return {"promoted": state, "replaces": None if state else current and current.name}

    @router.post("/promotion")
    def promote(job: Succeeded) -> Json:
        if job["id"] in promoted():
            raise ApiError(409, "This model has been promoted already. To return to it, undo the later promotions.")
        current = models.to_replace(job["model"])
        with as_bad_request("model"):
            old = current.source.name if current else job["internal"]["base"]
            promotions.promote(old, str(runner.folder_of(job).out))
        return promotion(job)

    @router.delete("/promotion")
    def roll_back(job: Succeeded) -> Json:
        if promoted()[-1:] != [job["id"]]:
            raise ApiError(409, "Only the latest promotion can be undone, and it is not this model's.")
        with as_bad_request("model"):
            promotions.roll_back()
        return promotion(job)

    @router.get("/model.zip")
    def download(job: Succeeded) -> Response:
        out, name = runner.folder_of(job).out, job["fine_tuned_model"].split(":")[2].strip(".") or "model"
        with writing(out.parent):
            archive = _zipped(out, name)
        headers = {"content-length": str(archive.tell()), "content-disposition": f'attachment; filename="{name}.zip"'}
        return StreamingResponse(_chunks(archive), headers=headers, media_type="application/zip")

    return router


def _zipped(model: Path, name: str) -> IO[bytes]:
    """What `tutelage push` would upload, in a folder of this name. The file is gone once it is closed."""
    file = tempfile.TemporaryFile(dir=model.parent)  # noqa: SIM115
    with ZipFile(file, "w", strict_timestamps=False) as archive:
        for member, content in publishable_files(locate(model), name).items():
            if isinstance(content, Path):
                archive.write(content, f"{name}/{member}")
            else:
                archive.writestr(f"{name}/{member}", content)
    return file


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(2**20):
            yield chunk
