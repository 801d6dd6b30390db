"""Sends a response, whole or streamed, and aborts generation as soon as the client disconnects."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tutelage.server.errors import ApiError
from tutelage.server.exchange import Exchange
from tutelage.server.worker import EngineWorker, Ticket

SEND_TIMEOUT = 60  # seconds before a client that has stopped reading is dropped
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    def __init__(self, exchange: Exchange, worker: EngineWorker, keep: Callable[[Exchange], None]) -> None:
        """`keep` runs before the last byte is sent, so the client can rate, continue or fetch the answer at once."""
        super().__init__()
        self._ticket, self._exchange, self._worker, self._keep = Ticket(exchange), exchange, worker, keep

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.start(self._ticket)
        work = self._stream(send) if self._exchange.stream else self._whole(scope, receive, send)
        answer, disconnect = asyncio.create_task(work), asyncio.ensure_future(receive())  # only a disconnect is left
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        except asyncio.CancelledError:  # the time for a graceful shutdown is up
            self._ticket.error = ApiError(503, "The server is shutting down.")
            self._ticket.updated.set()
            await asyncio.wait([answer], timeout=1)
        finally:
            answer.cancel()
            disconnect.cancel()
            self._worker.end(self._ticket)

    async def complete(self) -> None:
        """Finish the replies with no client to send them to. A full queue is waited out."""
        await self._worker.wait_for_room(len(self._exchange.replies))
        try:
            self._worker.start(self._ticket)
            await self._wait_for_rounds()
        finally:
            self._worker.end(self._ticket)

    async def _wait_for_update(self) -> None:
        await self._ticket.updated.wait()
        self._ticket.updated.clear()
        if self._ticket.error:
            raise self._ticket.error

    async def _wait_for_replies(self) -> None:
        while not all(reply.finish in ("stop", "length") for reply in self._exchange.replies):
            await self._wait_for_update()

    async def _wait_for_rounds(self) -> None:
        await self._wait_for_replies()
        while self._exchange.next_round():
            self._worker.start(self._ticket)
            await self._wait_for_replies()

    async def _conclude(self) -> None:
        if self._exchange.stored_request:  # which waits for the disk
            await asyncio.to_thread(self._keep, self._exchange)
        else:
            self._keep(self._exchange)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        def finished() -> JSONResponse:
            self._keep(self._exchange)
            return JSONResponse(self._exchange.whole())

        try:
            await self._wait_for_rounds()
            large = sum(reply.tokens + len(reply.scored) for reply in self._exchange.replies) > 500
            response = await asyncio.to_thread(finished) if large or self._exchange.stored_request else finished()
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        exchange, unfinished = self._exchange, len(self._exchange.replies)
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        text = exchange.opening()  # sent with the first token, so that no write competes with the prefill
        with suppress(TimeoutError):
            while unfinished:
                try:
                    await self._wait_for_update()
                except ApiError as error:
                    text, unfinished = text + exchange.failure(error), 0
                else:
                    for index, reply in enumerate(exchange.replies):
                        while reply.pieces and reply.pieces[0].finish != "error":
                            text += exchange.chunk(index, delta := reply.pieces.popleft())
                            unfinished -= bool(delta.finish)
                    if not unfinished:
                        await self._conclude()
                        text += exchange.closing()
                async with asyncio.timeout(SEND_TIMEOUT):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": bool(unfinished)})
                text = ""
