"""/v1/traffic, which is not OpenAI's: what is stored, its export and erasure, and who answers the app."""

import asyncio

from fastapi import APIRouter, Request

from tutelage.server.body import read_body
from tutelage.server.catalog import public
from tutelage.server.completion_store import CompletionStore, Selection
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.models import ServedModels
from tutelage.server.traffic.export import ExportRequest, export
from tutelage.server.traffic.gateway import Gateway
from tutelage.server.traffic.routing import Routing


def traffic_routes(gateway: Gateway | None, store: CompletionStore, files: Files, models: ServedModels) -> APIRouter:
    router = APIRouter()

    @router.get("")
    def status() -> Json:
        counts = {"recorded": store.count(Selection(recorded=True)), "local": store.count(Selection(recorded=False))}
        sizes = {"bytes": store.path.stat().st_size if store.path.exists() else 0, "max_bytes": store.limit}
        routing = gateway and gateway.routes.routing
        shadow = gateway.shadow.report() if gateway and routing and routing.model else None
        passing = {"upstream": gateway and gateway.upstream.url, "routing": routing and routing.model_dump()}
        return {"object": "traffic"} | counts | sizes | passing | {"shadow": shadow}

    @router.delete("")
    def erase() -> Json:
        store.clear()
        for file in files.all():
            if file["internal"].get("from_traffic"):
                files.delete(file)
        return {"object": "traffic", "deleted": True}

    @router.post("/export")
    async def export_rows(http: Request) -> Json:
        request = ExportRequest.parse(await read_body(http) or b"{}")
        return public(await asyncio.to_thread(export, request, store, files))

    @router.post("/routing")
    async def route(http: Request) -> Json:
        routing = Routing.parse(await read_body(http))
        if not gateway:
            raise ApiError(400, "This server has no --upstream.")
        if (routing.model or routing.mode != "record") and not models.location(routing.model):
            known = ", ".join(models.names()) or "it has none yet"
            raise ApiError(404, f"model must be one of this server's: {known}.", "model", "model_not_found")
        await asyncio.to_thread(lambda: gateway.routes.change(routing, store.last_number()))
        return await asyncio.to_thread(status)

    return router
