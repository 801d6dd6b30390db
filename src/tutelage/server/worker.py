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

FLUSH_INTERVAL = 1 / 60  # seconds between a stream's writes, each of which takes CPU time from the kernels

_log = logging.getLogger("uvicorn.error")


@dataclass(eq=False)
class Ticket:
    """A request in flight. Its output is buffered in its replies, so a slow client never blocks the engine."""

    exchange: Exchange
    updated: asyncio.Event = field(default_factory=asyncio.Event)
    arrived_at: float = field(default_factory=time.perf_counter)
    error: ApiError | None = None


class EngineWorker:
    """Only the engine thread starts, steps and cancels replies. The event loop calls the public methods."""

    def __init__(self, capacity: int, metrics: Metrics) -> None:
        """`capacity` is the most replies that may be running or waiting."""
        self._capacity, self._metrics = capacity, metrics
        self._admitted: set[Ticket] = set()
        self._commands: queue.SimpleQueue[tuple[Ticket, bool] | None] = queue.SimpleQueue()
        self._active: dict[Reply, Ticket] = {}
        self._pending_wakeups: set[asyncio.Event] = set()
        self._next_flush = 0.0

    def __enter__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._commands.put(None)
        self._thread.join()

    def check_room(self, replies: int) -> None:
        if replies > self._capacity:
            raise ApiError(400, f"This server takes at most {self._capacity} choices at once. Raise --max-queue.", "n")
        if self._taken() + replies > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")

    async def wait_for_room(self, replies: int) -> None:
        while (taken := self._taken()) and taken + replies > self._capacity:
            await asyncio.sleep(0.1)

    def start(self, ticket: Ticket) -> None:
        """A request is admitted once: the later rounds of its replies are never refused."""
        if ticket not in self._admitted:
            self.check_room(len(ticket.exchange.replies))
            self._admitted.add(ticket)
        self._commands.put((ticket, True))

    def end(self, ticket: Ticket) -> None:
        """Release a request's slots and KV cache, whether or not it has finished."""
        self._admitted.discard(ticket)
        self._commands.put((ticket, False))

    def _taken(self) -> int:
        return sum(not reply.finish for ticket in self._admitted for reply in ticket.exchange.replies)

    def _run(self) -> None:
        while self._drain_commands():
            self._step()

    def _drain_commands(self) -> bool:
        """Blocks while nothing is running. Returns False on shutdown."""
        while not (self._active and self._commands.empty()):
            if not self._execute(self._commands.get()):
                return False
        return True

    def _execute(self, command: tuple[Ticket, bool] | None) -> bool:
        if command:
            ticket, start = command
            try:
                for reply in ticket.exchange.replies if start else []:
                    self._active[reply] = ticket
                    ticket.exchange.llm.start(reply)
            except Exception as failure:
                self._fail(ticket, failure)
            if not start:
                self._cancel(ticket)
        return bool(command)

    def _step(self) -> None:
        llms = [ticket.exchange.llm for ticket in self._active.values()]
        for engine, llm in {llm.engine: llm for llm in llms}.items():  # adapters of one base share an engine
            try:
                replies = llm.step()
            except Exception as failure:
                for ticket in {ticket for ticket in self._active.values() if ticket.exchange.llm.engine is engine}:
                    self._fail(ticket, failure)
                continue
            self._metrics.wrote(len(replies))
            for reply in filter(self._active.__contains__, replies):
                ticket = self._active.pop(reply) if reply.finish else self._active[reply]
                if reply.tokens == 1:
                    self._metrics.started(time.perf_counter() - ticket.arrived_at, len(reply.request.prompt))
                if reply.tokens == 1 or reply.finish:
                    self._next_flush = 0.0
                if reply.request.failure:
                    self._fail(ticket, reply.request.failure)
                elif reply.finish or ticket.exchange.stream:
                    self._pending_wakeups.add(ticket.updated)
        if self._pending_wakeups and (now := time.perf_counter()) >= self._next_flush:
            self.loop.call_soon_threadsafe(_wake, self._pending_wakeups)
            self._pending_wakeups, self._next_flush = set(), now + FLUSH_INTERVAL

    def _cancel(self, ticket: Ticket) -> None:
        for reply in ticket.exchange.replies:
            self._active.pop(reply, None)
            ticket.exchange.llm.cancel(reply)

    def _fail(self, ticket: Ticket, failure: Exception) -> None:
        if not isinstance(failure, UserError):
            _log.error("Generation failed", exc_info=failure)
        cause = failure if isinstance(failure, UserError) else "The server's log has the cause."
        ticket.error = ApiError(400 if isinstance(failure, SchemaError) else 500, f"Generation failed. {cause}")
        self._cancel(ticket)
        self.loop.call_soon_threadsafe(ticket.updated.set)


def _wake(readers: set[asyncio.Event]) -> None:
    for reader in readers:
        reader.set()
