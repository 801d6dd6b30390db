"""Decides who answers a request on a server that has an --upstream, and records what the upstream answers."""

import json
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from fastapi import Request, Response

from tutelage.errors import UserError
from tutelage.server.body import read_body
from tutelage.server.completion_store import CompletionStore
from tutelage.server.errors import ApiError
from tutelage.server.generation import Generation
from tutelage.server.models import ServedModels
from tutelage.server.traffic.recording import RECORDED_ROUTES, read_call
from tutelage.server.traffic.routing import RoutingFile
from tutelage.server.traffic.shadow import Shadow
from tutelage.server.traffic.upstream import Upstream

# Nothing else is passed on, so the provider's key opens none of the account's files, jobs or settings.
PASSED_ROUTES = (*RECORDED_ROUTES, "/v1/completions", "/v1/embeddings", "/v1/moderations")

_log = logging.getLogger("uvicorn.error")


class Gateway:
    def __init__(
        self, upstream: Upstream, models: ServedModels, generation: Generation, store: CompletionStore
    ) -> None:
        self.upstream, self._models, self._generation, self._store = upstream, models, generation, store
        self.routes = RoutingFile(models.workspace.folder)
        self.shadow = Shadow(store, self.routes, generation)
        self._recorder = ThreadPoolExecutor(1, "recorder")  # so that no response waits for the disk

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self.shadow, self._recorder:
            async with self.upstream.client:
                yield

    async def respond(self, route: str, http: Request) -> Response:
        body, routing = await read_body(http), self.routes.routing
        asked = _model_in(body)
        if route in self._generation.routes and (not asked or self._models.location(asked)):
            return await self._generation.respond(route, body)
        if route not in RECORDED_ROUTES:
            return self.upstream.relay(route, http.headers, body, None)
        if routing.mode == "take_over" and routing.replaces in ("", asked):
            with suppress(ApiError, UserError):  # what our model refuses, such as an image, still gets an answer
                return await self._generation.respond(route, body, routing.model)
        record = partial(self._record, route, body)
        return self.upstream.relay(route, http.headers, body, lambda response: self._recorder.submit(record, response))

    def _record(self, route: str, request: bytes, response: bytes) -> None:
        try:
            if self._store.limit and (call := read_call(route, request, response)):
                self._store.add(*call, recorded=True)
                self.shadow.wake()
        except UserError as error:
            _log.error("A call was not recorded. %s", error)


def _model_in(body: bytes) -> str:
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"model": str(name)}:
                return name
    return ""
