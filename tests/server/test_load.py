import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tiny import chat, until

from tutelage.engine.sampling import Sampler

ENDLESS = {"model": "", "messages": chat("Hi"), "max_tokens": 200, "logit_bias": {"2": -100}}


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name.removeprefix("tutelage_"): sample.value for family in families for sample in family.samples}


@contextmanager
def process(model, *flags):
    command = [sys.executable, "-m", "tutelage", "serve", model, "--port", "0", "--quant", "none", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            url = next(found[0] for line in child.stderr if (found := re.search(r"http://\S+/v1", line)))
            with httpx.Client(base_url=url, timeout=60) as http:
                yield child, http
        finally:
            child.kill()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(serve, monkeypatch, stream):
    server = serve(api_key="any")
    engine, step, steps = server.llm.engine, server.llm.engine.step, []
    monkeypatch.setattr(engine, "step", lambda: steps.append(time.sleep(0.02)) or step())
    if stream:
        with server.client.chat.completions.create(stream=True, **ENDLESS) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            server.client.chat.completions.create(timeout=0.3, **ENDLESS)
    until(lambda: steps and not engine.busy)
    assert len(steps) < 200
    assert engine.scheduler.pool.available == engine.scheduler.pool.count


def test_a_full_queue_is_a_429_until_someone_leaves(serve, monkeypatch):
    server, go = serve(max_queue=2), threading.Event()
    create, step = server.client.chat.completions.create, server.llm.step
    monkeypatch.setattr(server.llm, "step", lambda: go.wait() and step())
    try:
        with create(stream=True, n=66, **ENDLESS), pytest.raises(openai.RateLimitError) as refusal:
            create(**ENDLESS)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert server.http.get("/health").json() == {"status": "ok"}
    finally:
        go.set()
    until(lambda: not server.llm.engine.busy)
    assert create(**ENDLESS).choices
    with pytest.raises(openai.BadRequestError, match="--max-queue"):
        create(n=67, **ENDLESS)


def test_a_small_cache_preempts_and_changes_no_answer(serve):
    roomy, small = serve(), serve(cache_mb=1)
    answers = [server.client.chat.completions.create(n=24, seed=0, **ENDLESS).choices for server in (roomy, small)]
    assert answers[0] == answers[1]
    seen = metrics(small)
    assert seen["preemptions"] > 0 == metrics(roomy)["preemptions"]
    assert (seen["cache_pages_used"], seen["requests_waiting"], seen["requests_running"]) == (0, 0, 0)
    assert (seen["generated_tokens_total"], seen["time_to_first_token_seconds_count"]) == (24 * 200, 24)
    assert seen["tokens_per_second"] > 0


def test_a_client_that_does_not_read_holds_up_no_other(server, ask):
    body = json.dumps(ENDLESS | {"stream": True, "n": 32, "logprobs": True, "top_logprobs": 20})  # about 10 MB
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as deaf:
        written = metrics(server)["generated_tokens_total"]
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        deaf.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: metrics(server)["generated_tokens_total"] == written + 32 * 200)
        assert ask().usage.completion_tokens == 20


def test_a_request_that_fails_harms_none_beside_it(ask, monkeypatch):
    expected, draw = ask(**ENDLESS).choices, Sampler.plan
    monkeypatch.setattr(
        Sampler, "plan", lambda self, *given: 1 / 0 if self._sampling.seed == 13 else draw(self, *given)
    )
    with ThreadPoolExecutor(2) as pool:
        good, bad = (pool.submit(ask, seed=seed, **ENDLESS) for seed in (1, 13))
        assert isinstance(bad.exception(), openai.InternalServerError)
        assert good.result().choices == expected


def test_a_failure_of_the_engine_is_a_500_and_the_server_goes_on(ask, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.llm.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            ask()
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(ask(stream=True))
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(server.client.responses.create(model="", input="Hi", stream=True))
    assert ask().usage.completion_tokens == 20


def test_ratings_survive_a_kill_and_answers_survive_a_sigterm(tiny, tmp_path):
    acknowledged = {}
    with process(tiny(), "--workspace", tmp_path) as (child, http):

        def rate(number):
            completion = http.post("/chat/completions", json=ENDLESS | {"max_tokens": 2}).json()["id"]
            acknowledged[http.post("/feedback", json={"completion_id": completion, "rating": "up"}).json()["id"]] = (
                completion
            )
            if len(acknowledged) >= 30:
                child.kill()

        with ThreadPoolExecutor(8) as pool:
            outcomes = [pool.submit(rate, number) for number in range(60)]
        assert any(outcome.exception() for outcome in outcomes)

    with process(tiny(), "--workspace", tmp_path) as (child, http):
        kept = {entry["id"]: entry["completion_id"] for entry in http.get("/feedback?limit=100").json()["data"]}
        assert kept.items() >= acknowledged.items()
        assert http.post("/feedback", json={"completion_id": kept[1], "rating": "down"}).json()["id"] == 1
        with http.stream("POST", "/chat/completions", json=ENDLESS | {"stream": True, "n": 8}) as response:
            child.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert child.wait(30) in (0, -signal.SIGTERM)
