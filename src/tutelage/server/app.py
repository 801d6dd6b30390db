"""The routes."""

import asyncio
import mimetypes
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tutelage.backends import BACKENDS, choose_device
from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.options import ServeOptions
from tutelage.server.body import ModelRequest, read_body
from tutelage.server.chat import Chat, ChatRequest
from tutelage.server.classify import Classify, ClassifyRequest
from tutelage.server.completions import Completion, CompletionRequest
from tutelage.server.delivery import Delivery
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Exchange, Json
from tutelage.server.files import Files, file_routes
from tutelage.server.guard import AccessMiddleware, HeadersMiddleware, Keys
from tutelage.server.jobs.routes import job_routes
from tutelage.server.jobs.runner import JobRunner
from tutelage.server.metrics import Metrics
from tutelage.server.models import ServedModels
from tutelage.server.ratings import feedback_routes
from tutelage.server.recent import ConversationCache
from tutelage.server.response_request import ResponseRequest
from tutelage.server.responses import Response as ResponseExchange
from tutelage.server.worker import EngineWorker

_ROUTES = "chat/completions, completions, responses, classify, models, feedback, files and fine_tuning/jobs"
_WEB = Path(__file__).with_name("web")
mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers refuse to run


def create_app(models: ServedModels, options: ServeOptions) -> ASGIApp:
    metrics, recent = Metrics(models), ConversationCache(options.recent_mb * 2**20)
    device = next((llm.device for llm in models.all()), None) or choose_device(options.device)
    worker, keys = EngineWorker(BACKENDS[device].slots + options.max_queue, metrics), Keys(options)
    files = Files(models.workspace.folder)
    jobs = JobRunner(models.workspace.folder, files, models.tuned, options.device)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with worker, models, jobs:
            yield

    failures = ApiError, UserError, HTTPException, RequestValidationError, Exception
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=dict.fromkeys(failures, _error_response))
    app.include_router(_generation_routes(models, worker, recent), prefix="/v1")
    app.include_router(feedback_routes(models, recent, keys), prefix="/v1/feedback")
    admin = [Depends(keys.require_admin)]
    app.include_router(file_routes(files, options.upload_mb), prefix="/v1/files", dependencies=admin)
    app.include_router(job_routes(jobs, files, models), prefix="/v1", dependencies=admin)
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
        case ApiError():
            return error.response()
        case HTTPException():
            hint = f"Under /v1 this server has {_ROUTES}."
            message = f"{error.detail}: {request.method} {request.url.path}. {hint}"
            return ApiError(error.status_code, message).response()
        case RequestValidationError():
            param, reason = str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"]
            return ApiError(400, f"{param}: {reason}.", param).response()
    return ApiError(500, str(error) if isinstance(error, UserError) else "The server's log has the cause.").response()


def _generation_routes(models: ServedModels, worker: EngineWorker, recent: ConversationCache) -> APIRouter:
    router, created = APIRouter(), int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "tutelage"}

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": list(map(card, models.names()))}

    @router.get("/models/{name:path}")
    def get_model(name: str) -> Json:
        return card(name if name in models.names() else models.named(name).name)

    async def generate(http: Request, kind: type[ModelRequest], make: Callable[[LLM, Any], Exchange]) -> Response:
        def prepare() -> Exchange:
            request = kind.parse(body)
            return make(models.named(request.model), request)

        body = await read_body(http)
        worker.check_room(1)  # a full queue refuses before the prompt is tokenized
        return Delivery(await asyncio.to_thread(prepare), worker, recent)

    @router.post("/chat/completions")
    async def chat(http: Request) -> Response:
        return await generate(http, ChatRequest, Chat)

    @router.post("/completions")
    async def complete(http: Request) -> Response:
        return await generate(http, CompletionRequest, Completion)

    @router.post("/classify")
    async def classify(http: Request) -> Response:
        return await generate(http, ClassifyRequest, Classify)

    @router.post("/responses")
    async def respond(http: Request) -> Response:
        return await generate(http, ResponseRequest, partial(ResponseExchange, recent=recent))

    @router.get("/responses/{key}")
    async def get_response(key: str) -> Json | None:
        return recent.response(key).response

    @router.delete("/responses/{key}")
    async def delete_response(key: str) -> Json:
        recent.response(key)
        recent.remove(key)
        return {"id": key, "object": "response", "deleted": True}

    return router
