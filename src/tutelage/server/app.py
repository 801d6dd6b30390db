"""The routes."""

import mimetypes
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tutelage.backends import BACKENDS, choose_device
from tutelage.errors import UserError
from tutelage.options import ServeOptions
from tutelage.server.batches.routes import batch_routes
from tutelage.server.batches.runner import BatchRunner
from tutelage.server.body import read_body
from tutelage.server.completion_store import CompletionStore
from tutelage.server.errors import ApiError, as_api_error
from tutelage.server.exchange import Json
from tutelage.server.files import Files, file_routes
from tutelage.server.generation import Generation
from tutelage.server.guard import AccessMiddleware, HeadersMiddleware, Keys
from tutelage.server.jobs.results import result_routes
from tutelage.server.jobs.routes import job_routes, planning_routes
from tutelage.server.jobs.runner import JobRunner
from tutelage.server.metrics import Metrics
from tutelage.server.models import ServedModels
from tutelage.server.ratings import feedback_routes
from tutelage.server.recent import ConversationCache
from tutelage.server.stored import stored_routes
from tutelage.server.traffic.gateway import PASSED_ROUTES, Gateway
from tutelage.server.traffic.routes import traffic_routes
from tutelage.server.traffic.upstream import Upstream
from tutelage.server.worker import EngineWorker

_ROUTES = "chat/completions, completions, responses, classify, models, feedback, files, fine_tuning, batches, traffic"
_WEB = Path(__file__).with_name("web")
mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers refuse to run


def create_app(models: ServedModels, options: ServeOptions) -> ASGIApp:
    metrics, recent = Metrics(models), ConversationCache(options.recent_mb * 2**20)
    device = next((llm.device for llm in models.all()), None) or choose_device(options.device)
    worker, keys = EngineWorker(BACKENDS[device].slots + options.max_queue, metrics), Keys(options)
    store = CompletionStore(models.workspace.folder, options.store_mb * 2**20)
    generation = Generation(models, worker, recent, store)
    gateway = Gateway(Upstream(options.upstream, keys), models, generation, store) if options.upstream else None
    files = Files(models.workspace.folder)
    jobs = JobRunner(models.workspace.folder, files, models.tuned, options.device)
    batches = BatchRunner(models.workspace.folder, files, generation)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with worker, models, jobs, batches:
            async with gateway.running() if gateway else nullcontext():
                yield

    async def generate(route: str, http: Request) -> Response:
        return await generation.respond(route, await read_body(http))

    failures = ApiError, UserError, HTTPException, RequestValidationError, Exception
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=dict.fromkeys(failures, _error_response))
    handlers: dict[str, Callable[[str, Request], Awaitable[Response]]] = dict.fromkeys(generation.routes, generate)
    handlers |= dict.fromkeys(PASSED_ROUTES, gateway.respond) if gateway else {}
    for route, handler in handlers.items():
        app.add_route(route, partial(handler, route), ["POST"])
    app.include_router(_lookup_routes(models, recent), prefix="/v1")
    app.include_router(feedback_routes(models, recent, keys), prefix="/v1/feedback")
    admin = [Depends(keys.require_admin)]
    app.include_router(file_routes(files, options.upload_mb), prefix="/v1/files", dependencies=admin)
    app.include_router(job_routes(jobs, files, models), prefix="/v1", dependencies=admin)
    app.include_router(planning_routes(files, models, options.device), prefix="/v1/fine_tuning", dependencies=admin)
    app.include_router(result_routes(jobs, models), prefix="/v1/fine_tuning/jobs/{key}", dependencies=admin)
    app.include_router(stored_routes(store, recent), prefix="/v1/chat/completions", dependencies=admin)
    app.include_router(traffic_routes(gateway, store, files, models), prefix="/v1/traffic", dependencies=admin)
    app.include_router(batch_routes(batches, files, generation.routes), prefix="/v1/batches", dependencies=admin)
    app.mount("/web", StaticFiles(directory=_WEB))

    @app.get("/")
    async def page() -> Response:
        return FileResponse(_WEB / "index.html")

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    origins = [origin.rstrip("/").lower() for origin in options.cors]
    guarded: ASGIApp = AccessMiddleware(app, keys, origins)
    if origins:
        guarded = CORSMiddleware(guarded, origins, ["*"], ["*"], expose_headers=["retry-after", "x-request-id"])
    return HeadersMiddleware(guarded, metrics.responded)


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            hint = f"Under /v1 this server has {_ROUTES}."
            message = f"{error.detail}: {request.method} {request.url.path}. {hint}"
            return ApiError(error.status_code, message).response()
        case RequestValidationError():
            param, reason = str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"]
            return ApiError(400, f"{param}: {reason}.", param).response()
    return as_api_error(error).response()


def _lookup_routes(models: ServedModels, recent: ConversationCache) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "tutelage"}

    @router.get("/models")
    async def list_models() -> Json:
        """For the page, it also names those that are not just a job's, and the one of --compare."""
        roles = {"served": [llm.name for llm in models.all()], "compare": models.rival and models.rival.name}
        return {"object": "list", "data": list(map(card, models.names()))} | roles

    @router.get("/models/{name:path}")
    def get_model(name: str) -> Json:
        return card(name if name in models.names() else models.named(name).name)

    @router.get("/responses/{key}")
    async def get_response(key: str) -> Json | None:
        return recent.response(key).response

    @router.delete("/responses/{key}")
    async def delete_response(key: str) -> Json:
        recent.response(key)
        recent.remove(key)
        return {"id": key, "object": "response", "deleted": True}

    return router
