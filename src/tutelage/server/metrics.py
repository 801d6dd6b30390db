"""What /metrics shows to Prometheus. It holds counts and times, and no text."""

import time
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from tutelage.engine.scheduler import Scheduler
from tutelage.server.models import ServedModels

RATE_SECONDS = 10
_BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60
_SCHEDULER_GAUGES: dict[str, tuple[str, Callable[[Scheduler], int]]] = {
    "requests_running": ("Answers being written", lambda scheduler: len(scheduler.running)),
    "requests_waiting": ("Answers in the queue", lambda scheduler: len(scheduler.waiting)),
    "cache_pages": ("Pages that the cache has", lambda scheduler: scheduler.pool.count),
    "cache_pages_used": ("Pages that answers hold", lambda scheduler: scheduler.pool.count - scheduler.pool.available),
    "preemptions": (
        "Answers put back in the queue since the model was loaded",
        lambda scheduler: scheduler.preemptions,
    ),
}


class Metrics:
    def __init__(self, models: ServedModels) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"tutelage_{name}", meaning, registry=registry).set_function(read)

        def over_models(read: Callable[[Scheduler], int]) -> Callable[[], float]:
            return lambda: sum(map(read, {llm.engine.scheduler for llm in [*models.all(), *models.tuned.loaded()]}))

        for name, (meaning, read) in _SCHEDULER_GAUGES.items():
            gauge(name, meaning, over_models(read))
        gauge("tokens_per_second", f"Tokens written, over the last {RATE_SECONDS} seconds", self._rate)
        self._responses = Counter("tutelage_responses", "HTTP responses", ["status"], registry=registry)
        self._prompt_tokens = Counter("tutelage_prompt_tokens", "Tokens read", registry=registry)
        self._generated_tokens = Counter("tutelage_generated_tokens", "Tokens written", registry=registry)
        self._ttft = Histogram(
            "tutelage_time_to_first_token_seconds", "Time in the queue included", registry=registry, buckets=_BUCKETS
        )
        self._tokens_by_second: deque[list[int]] = deque([[0, 0]], RATE_SECONDS + 1)

    def responded(self, status: int) -> None:
        self._responses.labels(status).inc()

    def started(self, seconds: float, prompt_tokens: int) -> None:
        self._ttft.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)

    def wrote(self, tokens: int) -> None:
        self._generated_tokens.inc(tokens)
        if self._tokens_by_second[-1][0] != (now := int(time.monotonic())):
            self._tokens_by_second.append([now, 0])
        self._tokens_by_second[-1][1] += tokens

    def _rate(self) -> float:
        now = time.monotonic()
        since = int(now) - RATE_SECONDS
        return sum(tokens for second, tokens in list(self._tokens_by_second) if second >= since) / (now - since)

    def text(self) -> bytes:
        return generate_latest(self._registry)
