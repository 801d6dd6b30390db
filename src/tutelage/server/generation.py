"""Takes a request's body to a model, and its answer to the client."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from fastapi import Response

from tutelage.engine.llm import LLM
from tutelage.errors import UserError
from tutelage.server.body import ModelRequest
from tutelage.server.chat import Chat, ChatRequest
from tutelage.server.classify import Classify, ClassifyRequest
from tutelage.server.completion_store import CompletionStore
from tutelage.server.completions import Completion, CompletionRequest
from tutelage.server.delivery import Delivery
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Exchange, Json
from tutelage.server.models import ServedModels
from tutelage.server.recent import ConversationCache
from tutelage.server.response_request import ResponseRequest
from tutelage.server.responses import Response as ResponseExchange
from tutelage.server.worker import EngineWorker

_log = logging.getLogger("uvicorn.error")


class Generation:
    def __init__(
        self, models: ServedModels, worker: EngineWorker, recent: ConversationCache, store: CompletionStore
    ) -> None:
        self._models, self._worker, self._recent, self._store = models, worker, recent, store
        self.routes: dict[str, tuple[type[ModelRequest], Callable[[LLM, Any], Exchange]]] = {
            "/v1/chat/completions": (ChatRequest, partial(Chat, documents=models.documents)),
            "/v1/completions": (CompletionRequest, Completion),
            "/v1/classify": (ClassifyRequest, Classify),
            "/v1/responses": (ResponseRequest, partial(ResponseExchange, recent=recent, documents=models.documents)),
        }

    async def respond(self, route: str, body: bytes, model: str | None = None) -> Response:
        """`model` answers in place of the one that the body names."""
        self._worker.check_room(1)  # a full queue refuses before the prompt is tokenized
        return Delivery(await asyncio.to_thread(self._prepare, route, body, model), self._worker, self._keep)

    def submit(self, route: str, body: bytes, model: str | None = None) -> Future[Json]:
        """For background threads. It waits for room in the queue, and cancelling the future stops the answer."""

        async def answer() -> Json:
            exchange = await asyncio.to_thread(self._prepare, route, body, model)
            if exchange.stream:
                raise ApiError(400, "There is no client to stream to.", "stream")
            await Delivery(exchange, self._worker, self._keep).complete()
            await asyncio.to_thread(self._save, exchange)
            return await asyncio.to_thread(exchange.whole)

        return asyncio.run_coroutine_threadsafe(answer(), self._worker.loop)

    def _prepare(self, route: str, body: bytes, model: str | None) -> Exchange:
        kind, make = self.routes[route]
        request = kind.parse(body)
        if model and not self._models.location(model):  # or a server's only model would answer under any name
            raise ApiError(404, f"This server no longer has {model}.", "model", "model_not_found")
        return make(self._models.named(model or request.model), request)

    def _keep(self, exchange: Exchange) -> None:
        if conversation := exchange.conversation():
            self._recent.add(exchange.id, conversation)
        self._save(exchange)

    def _save(self, exchange: Exchange) -> None:
        if exchange.stored_request:
            try:
                self._store.add(exchange.stored_request, exchange.whole())
            except UserError as error:  # the answer is still worth sending
                _log.error("A completion was not stored. %s", error)
