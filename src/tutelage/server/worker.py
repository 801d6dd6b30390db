"""Runs the engines on a thread of its own, and wakes the event loop when there is something to send."""

import asyncio
import logging
import queue
import threading
import time
from dataclasses import dataclass, field

from tutelage.engine.reply import Reply
from tutelage.errors import SchemaError, UserError
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Exchange
from tutelage.server.metrics import Metrics

FRAME = 1 / 60  # seconds between a fast stream's writes. Each takes a core from the kernels, and no eye sees more

_log = logging.getLogger("uvicorn.error")


@dataclass(eq=False)
class Ticket:
    """An exchange in progress. Its pieces wait in its replies, so a slow reader holds up no other."""

    exchange: Exchange
    news: asyncio.Event = field(default_factory=asyncio.Event)
    began: float = field(default_factory=time.perf_counter)
    error: ApiError | None = None


class Worker:
    """Only its thread starts, steps and cancels replies. The other methods are for the event loop."""

    def __init__(self, capacity: int, metrics: Metrics) -> None:
        """`capacity` is the most replies that may be running or waiting."""
        self._capacity, self._metrics = capacity, metrics
        self._admitted: set[Ticket] = set()
        self._orders: queue.SimpleQueue[tuple[Ticket, bool] | None] = queue.SimpleQueue()
        self._live: dict[Reply, Ticket] = {}
        self._unwoken: set[asyncio.Event] = set()
        self._due = 0.0

    def __enter__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    def check_room(self, replies: int) -> None:
        if replies > self._capacity:
            raise ApiError(400, f"This server takes at most {self._capacity} choices at once. Raise --max-queue.", "n")
        taken = sum(not reply.finish for ticket in self._admitted for reply in ticket.exchange.replies)
        if taken + replies > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")

    def start(self, ticket: Ticket) -> None:
        self.check_room(len(ticket.exchange.replies))
        self._admitted.add(ticket)
        self._orders.put((ticket, True))

    def end(self, ticket: Ticket) -> None:
        """Free all that a ticket holds, whether it has finished or not."""
        self._admitted.discard(ticket)
        self._orders.put((ticket, False))

    def _run(self) -> None:
        while self._take_orders():
            self._step()

    def _take_orders(self) -> bool:
        while not (self._live and self._orders.empty()):
            if not self._obey(self._orders.get()):
                return False
        return True

    def _obey(self, order: tuple[Ticket, bool] | None) -> bool:
        if order:
            ticket, start = order
            try:
                for reply in ticket.exchange.replies if start else []:
                    self._live[reply] = ticket
                    ticket.exchange.assistant.start(reply)
            except Exception as failure:
                self._fail(ticket, failure)
            if not start:
                self._cancel(ticket)
        return bool(order)

    def _step(self) -> None:
        for assistant in {ticket.exchange.assistant for ticket in self._live.values()}:
            try:
                replies = assistant.step()
            except Exception as failure:
                for ticket in {ticket for ticket in self._live.values() if ticket.exchange.assistant is assistant}:
                    self._fail(ticket, failure)
                continue
            self._metrics.wrote(len(replies))
            for reply in filter(self._live.__contains__, replies):
                ticket = self._live.pop(reply) if reply.finish else self._live[reply]
                if reply.tokens == 1:
                    self._metrics.started(time.perf_counter() - ticket.began, len(reply.request.prompt))
                if reply.tokens == 1 or reply.finish:
                    self._due = 0.0
                if reply.request.failure:
                    self._fail(ticket, reply.request.failure)
                elif reply.finish or ticket.exchange.stream:
                    self._unwoken.add(ticket.news)
        if self._unwoken and (now := time.perf_counter()) >= self._due:
            self._loop.call_soon_threadsafe(_wake, self._unwoken)
            self._unwoken, self._due = set(), now + FRAME

    def _cancel(self, ticket: Ticket) -> None:
        for reply in ticket.exchange.replies:
            self._live.pop(reply, None)
            ticket.exchange.assistant.cancel(reply)

    def _fail(self, ticket: Ticket, failure: Exception) -> None:
        if not isinstance(failure, UserError):
            _log.error("Generation failed", exc_info=failure)
        cause = failure if isinstance(failure, UserError) else "The server's log has the cause."
        ticket.error = ApiError(400 if isinstance(failure, SchemaError) else 500, f"Generation failed. {cause}")
        self._cancel(ticket)
        self._loop.call_soon_threadsafe(ticket.news.set)


def _wake(readers: set[asyncio.Event]) -> None:
    for reader in readers:
        reader.set()
