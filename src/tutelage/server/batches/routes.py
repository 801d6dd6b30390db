"""/v1/batches."""

import asyncio
from collections.abc import Collection
from typing import Literal

from fastapi import APIRouter, Request

from tutelage.server.batches.runner import BatchRunner, set_status
from tutelage.server.body import Body, Metadata, read_body
from tutelage.server.catalog import public
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json
from tutelage.server.files import Files
from tutelage.server.pagination import Limit, paginate


class BatchRequest(Body):
    unsupported = {"output_expires_after": []}

    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata = {}


def batch_routes(runner: BatchRunner, files: Files, endpoints: Collection[str]) -> APIRouter:
    router, batches = APIRouter(), runner.batches

    def queue(request: BatchRequest) -> Json:
        if request.endpoint not in endpoints:
            raise ApiError(400, f"endpoint must be one of {', '.join(endpoints)}.", "endpoint")
        files.meant_for("batch", request.input_file_id, "input_file_id")
        batch = batches.new() | {"object": "batch", "status": "validating"} | request.model_dump()
        batch |= dict.fromkeys(["errors", "output_file_id", "error_file_id"])
        batches.save(batch := batch | {"request_counts": {"total": 0, "completed": 0, "failed": 0}})
        runner.wake()
        return public(batch)

    @router.post("")
    async def create(http: Request) -> Json:
        return await asyncio.to_thread(queue, BatchRequest.parse(await read_body(http)))

    @router.get("")
    def list_batches(after: str = "", limit: Limit = 20) -> Json:
        return paginate(list(map(public, batches.all())), after, limit)

    @router.get("/{key}")
    def retrieve(key: str) -> Json:
        return public(batches.get(key))

    @router.post("/{key}/cancel")
    def cancel(key: str) -> Json:
        with batches.edit(key) as batch:
            if batch["status"] in ("completed", "failed"):
                raise ApiError(400, f"{key} has already {batch['status']}.")
            if following := {"validating": "cancelled", "in_progress": "cancelling"}.get(batch["status"]):
                set_status(batch, following)
        return public(batch)

    return router
