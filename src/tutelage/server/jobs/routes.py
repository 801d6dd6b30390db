"""/v1/fine_tuning: planning a job, the jobs themselves, and the deletion of a job's model."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request

from tutelage.feedback.promotions import check_replaceable
from tutelage.formats.files import remove
from tutelage.formats.private import private_folder
from tutelage.methods.stages import SFT
from tutelage.options import DEFAULT_MODEL, Device
from tutelage.server.body import read_body
from tutelage.server.catalog import public
from tutelage.server.errors import ApiError, as_bad_request
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.jobs import process
from tutelage.server.jobs.estimate import estimate
from tutelage.server.jobs.preview import preview
from tutelage.server.jobs.request import JobRequest, PreviewRequest
from tutelage.server.jobs.runner import UNFINISHED, JobRunner
from tutelage.server.models import ServedModels
from tutelage.server.pagination import Limit, metadata_filter, paginate
from tutelage.server.tuned import PREFIX
from tutelage.train.run import read_metrics

# What a job may start from, besides the models in service. Any other name could be a path, or a download of any size.
BASE_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    DEFAULT_MODEL,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-4.0-350m",
    "Qwen/Qwen3-0.6B",
)


def _starting_models(models: ServedModels) -> list[str]:
    return list(dict.fromkeys([*(llm.name for llm in models.all()), *BASE_MODELS, *models.names()]))


def _base(name: str, models: ServedModels) -> str:
    """The folder, or the name on the Hub, of a model that a job may start from."""
    if not (base := models.location(name) or (name in BASE_MODELS and name)):
        raise ApiError(
            400, f"A job cannot start from {name!r}. Take one of {', '.join(_starting_models(models))}.", "model"
        )
    return base


def planning_routes(files: Files, models: ServedModels, device: Device) -> APIRouter:
    """What there is to know before a job starts. These routes are not OpenAI's, and change nothing."""
    router = APIRouter()

    def path_of(key: str, param: str = "training_file") -> Path:
        return files.path_of(files.meant_for("fine-tune", key, param))

    @router.get("/models")
    def list_models() -> Json:
        return {"object": "list", "data": [{"id": name, "object": "model"} for name in _starting_models(models)]}

    @router.post("/preview")
    async def preview_file(http: Request) -> Json:
        request = PreviewRequest.parse(await read_body(http))
        file = files.meant_for("fine-tune", request.training_file, "training_file")
        return await asyncio.to_thread(preview, files.path_of(file), file["filename"], request.options)

    @router.post("/estimate")
    async def estimate_job(http: Request) -> Json:
        if (request := JobRequest.parse(await read_body(http))).stage is not SFT:
            raise ApiError(400, "Only a supervised job can be estimated.", "method")
        options = request.command_options() | {"model": _base(request.model, models), "device": device}
        if request.validation_file:
            options["eval_data"] = path_of(request.validation_file, "validation_file")
        with as_bad_request("model"):
            return await asyncio.to_thread(estimate, path_of(request.training_file), options)

    return router


def job_routes(runner: JobRunner, files: Files, models: ServedModels) -> APIRouter:
    router, jobs = APIRouter(), runner.jobs

    def queue(request: JobRequest) -> Json:
        base = _base(request.model, models)
        for param in "training_file", "validation_file":
            if (key := getattr(request, param)) is not None:
                files.meant_for("fine-tune", key, param)
        options, chosen, kind = request.command_options(), request.chosen(), request.method.type
        job = jobs.new() | {"object": "fine_tuning.job", "organization_id": "tutelage", "status": "queued"}
        job |= request.model_dump(include={"model", "training_file", "validation_file", "seed", "metadata"})
        job |= {"method": {"type": kind, kind: {"hyperparameters": chosen}}, "hyperparameters": chosen}
        job |= dict.fromkeys(["error", "fine_tuned_model", "finished_at", "trained_tokens"]) | {"result_files": []}
        job["options"] = request.options.model_dump(exclude_none=True)
        job["internal"] = {"base": base, "options": options, "name": _model_name(request, job["id"])}
        runner.folder_of(job).add_event("The job is queued.")
        jobs.save(job)
        runner.wake()
        return public(job)

    def erase(job: Json) -> None:
        out = runner.folder_of(job).out
        if job["status"] in UNFINISHED or process.find(job["internal"].get("pid"), out):
            raise ApiError(409, f"{job['id']} has not stopped. Cancel it first, and give it a moment.")
        for other in jobs.all():
            if other["status"] in UNFINISHED and other["internal"]["base"] == str(out):
                raise ApiError(409, f"{other['id']} starts from this model. Wait for that job, or cancel it.")
        with as_bad_request("model"):
            check_replaceable(out)
        models.tuned.remove(job["internal"]["name"])
        remove(private_folder(out))
        jobs.delete(job)

    @router.post("/fine_tuning/jobs")
    async def create(http: Request) -> Json:
        body = await read_body(http)
        return await asyncio.to_thread(lambda: queue(JobRequest.parse(body)))

    @router.get("/fine_tuning/jobs")
    def list_jobs(http: Request, after: str = "", limit: Limit = 20) -> Json:
        wanted = metadata_filter(http.query_params).items()
        return paginate([public(job) for job in jobs.all() if wanted <= job["metadata"].items()], after, limit)

    @router.get("/fine_tuning/jobs/{key}")
    def retrieve(key: str) -> Json:
        return public(jobs.get(key))

    @router.get("/fine_tuning/jobs/{key}/events")
    def list_events(key: str, after: str = "", limit: Limit = 20) -> Json:
        return paginate(runner.folder_of(jobs.get(key)).events(), after, limit)

    @router.get("/fine_tuning/jobs/{key}/checkpoints")
    def list_checkpoints(key: str, after: str = "", limit: Limit = 10) -> Json:
        """A checkpoint here is a model that answers, and a run saves only one: the step that it kept."""
        if not (job := jobs.get(key))["fine_tuned_model"]:
            return paginate([], after, limit)
        folder = runner.folder_of(job)
        kept = read_metrics(folder.out)[folder.record["kept_step"] - 1]
        checkpoint = {
            "id": key.replace("ftjob-", "ftckpt_"),
            "object": "fine_tuning.job.checkpoint",
            "created_at": job["finished_at"],
            "fine_tuning_job_id": key,
            "fine_tuned_model_checkpoint": job["fine_tuned_model"],
            "step_number": kept["step"],
            "metrics": {"step": kept["step"], "train_loss": kept["loss"], "full_valid_loss": kept.get("eval_loss")},
        }
        return paginate([checkpoint], after, limit)

    @router.post("/fine_tuning/jobs/{key}/cancel")
    def cancel(key: str) -> Json:
        with jobs.edit(key) as job:
            if job["status"] in UNFINISHED:
                runner.end(job, "cancelled", "The job was cancelled.")
            elif job["status"] != "cancelled":
                raise ApiError(400, f"{key} has already {job['status']}.")
        return public(job)

    @router.delete("/fine_tuning/jobs/{key}")
    def delete_job(key: str) -> Json:
        erase(jobs.get(key))
        return {"id": key, "object": "fine_tuning.job", "deleted": True}

    @router.delete("/models/{name:path}")
    def delete_model(name: str) -> Json:
        if not (job := next((job for job in jobs.all() if job["fine_tuned_model"] == name), None)):
            raise ApiError(404, f"No job has made a model {name!r}.", "model", "model_not_found")
        erase(job)
        return {"id": name, "object": "model", "deleted": True}

    return router


def _model_name(request: JobRequest, job_id: str) -> str:
    """As ft:BASE:SUFFIX:ID. A model that is tuned again keeps its BASE."""
    base = request.model.removeprefix(PREFIX).rstrip("/").rpartition("/")[2].partition(":")[0]
    return f"{PREFIX}{base}:{request.suffix}:{job_id[-8:]}"
