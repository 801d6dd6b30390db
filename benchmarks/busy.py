"""Training and serving beside one process that never sleeps, against the same work alone. It needs an idle machine."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import training
from common import THREADS, print_table, server, spread
from openai import OpenAI
from public_data import write

from tutelage.data.reader import read
from tutelage.data.rows import Row
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate

ROUNDS, ROWS, NEW_TOKENS = 3, 64, 256


@contextmanager
def _on_few_cores() -> Iterator[None]:
    """Child processes get as many cores as they have threads, or the busy one would take a spare core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:THREADS])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _row(work: str, seconds: Callable[[], float]) -> list[str]:
    alone, beside = [], []
    for _ in range(ROUNDS):
        alone.append(seconds())
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside.append(seconds())
            finally:
                neighbour.kill()
    times = (spread(1000 * each for each in side) for side in (alone, beside))
    return [work, *times, f"{statistics.median(beside) / statistics.median(alone):.2f}"]


def _answer_seconds(client: OpenAI, model: str, stop_ids: frozenset[int], streams: int) -> float:
    start, story = time.perf_counter(), [{"role": "user", "content": "Write a long story about a cat."}]
    endless = {"max_tokens": NEW_TOKENS, "logit_bias": dict.fromkeys(stop_ids, -100)}
    answer = client.chat.completions.create(model=model, messages=story, n=streams, temperature=1, **endless)
    assert answer.usage.completion_tokens == streams * NEW_TOKENS
    return time.perf_counter() - start


def measure(data: Path, model: str, scratch: Path, precision: str) -> None:
    chosen = random.Random(0).sample(read([data / "banking77/train.csv"]).rows, ROWS)
    rows, settings = write(scratch / "busy.jsonl", map(Row.as_json, chosen)), {"epochs": 1, "precision": precision}
    table = [["Work", "Alone, ms", "Beside it, ms", "Times as slow"]]
    with _on_few_cores():
        title = f"SFT with LoRA, {ROWS} rows of Banking77"
        table.append(_row(title, lambda: training.ours("sft", rows, model, settings).seconds))
        with server(model, "int8", "--speculation", "off") as port:
            client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
            source = locate(model)
            answer = partial(_answer_seconds, client, source.short_name, load_encoder(source).stop_ids)
            answer(1)  # loads the kernels
            table += [_row(f"Serving {n} x {NEW_TOKENS} tokens in INT8", partial(answer, n)) for n in (1, 16)]
    print_table(f"Beside one busy process, on {THREADS} cores", table)
