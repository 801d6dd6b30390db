import json
import time

import openai
import pytest
from openai.types import Batch
from openai.types.chat import ChatCompletion
from serving import running
from tiny import chat, until

from tutelage.data.reader import read
from tutelage.server.batches.runner import IN_FLIGHT, UNFINISHED

CHAT = "/v1/chat/completions"


def line(number, url=CHAT, **body):
    usual = {"model": "gpt-4", "messages": chat(f"Order {number}"), "max_tokens": 4, "temperature": 0}
    return {"custom_id": str(number), "method": "POST", "url": url, "body": usual | body if url == CHAT else body}


def start(client, lines, endpoint=CHAT):
    text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
    file = client.files.create(file=("in.jsonl", text.encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")


def finished(client, batch):
    until(lambda: client.batches.retrieve(batch.id).status not in UNFINISHED)
    return Batch.model_validate(client.batches.retrieve(batch.id).to_dict())


def responses(client, file_id):
    results = list(map(json.loads, client.files.content(file_id).text.splitlines()))
    by_id = {result["custom_id"]: result["response"] for result in results}
    assert len(by_id) == len(results)
    return by_id


def test_a_batch_gives_the_answers_of_single_requests_and_lists_those_that_fail(server, tmp_path):
    client, lines = server.client, list(map(line, range(IN_FLIGHT + 4)))
    bad = {"temperature": line("a", temperature=9), "stream": line("b", stream=True), "model": line("c", model="ft:x")}
    batch = finished(client, start(client, [*lines, "", *bad.values()]))
    assert batch.status == "completed" and batch.completed_at >= batch.in_progress_at >= batch.created_at
    assert batch.request_counts.to_dict() == {"total": len(lines) + 3, "completed": len(lines), "failed": 3}
    good, failed = responses(client, batch.output_file_id), responses(client, batch.error_file_id)
    for each in lines:
        alone = client.chat.completions.create(**each["body"])
        assert ChatCompletion.model_validate(good[each["custom_id"]]["body"]).choices == alone.choices
    assert [failed[key]["body"]["error"]["param"] for key in "abc"] == list(bad)
    assert [failed[key]["status_code"] for key in "abc"] == [400, 400, 404]
    assert not list(server.workspace.glob("batches/*/*.jsonl"))
    with pytest.raises(openai.BadRequestError, match="already completed"):
        client.batches.cancel(batch.id)

    for name, key in ("in", batch.input_file_id), ("out", batch.output_file_id):
        client.files.content(key).write_to_file(tmp_path / f"{name}.jsonl")
    assert len(read([tmp_path / "in.jsonl", tmp_path / "out.jsonl"], ("answer",)).rows) >= len(lines) - 2


def test_other_endpoints_and_a_full_queue(serve):
    server = serve(max_queue=0)
    client, slots = server.client, server.llm.engine.model.backend.slots
    texts = [line(number, "/v1/completions", prompt="Hi", max_tokens=2, n=slots + number // 3) for number in range(4)]
    first = start(client, texts, "/v1/completions")
    second = start(client, [line(0, "/v1/responses", input="Hi", max_output_tokens=2)], "/v1/responses")
    assert finished(client, first).request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert responses(client, finished(client, second).output_file_id)["0"]["body"]["object"] == "response"
    assert [batch.id for batch in client.batches.list(limit=1)] == [second.id, first.id]


def test_a_malformed_file_fails_with_its_lines(server, monkeypatch):
    monkeypatch.setattr("tutelage.server.batches.input_file.MAX_REQUESTS", 2)
    client = server.client
    lines = [line(1), "{", line(1), line(2, "/v1/files"), line(3) | {"method": "GET"}, line(4), line(5)]
    batch = finished(client, start(client, lines))
    assert (batch.status, batch.output_file_id) == ("failed", None)
    found = [(error.line, error.param) for error in batch.errors.data]
    assert found == [(2, None), (3, "custom_id"), (4, "url"), (5, "method"), (7, None)]
    assert finished(client, start(client, [" "])).errors.data[0].code == "empty_file"
    with pytest.raises(openai.BadRequestError, match="endpoint must be"):
        start(client, [line(1)], "/v1/embeddings")


def test_batches_need_the_admin_key(serve):
    with pytest.raises(openai.PermissionDeniedError):
        serve([], api_key="any").client.batches.list()


def stall(server, monkeypatch):
    """Its engine does no more once the first requests of a batch are answered."""
    step = server.llm.step

    def stalled():
        answered = any(path.stat().st_size for path in server.workspace.glob("batches/*/results.jsonl"))
        time.sleep(0.005)
        return [] if answered else step()

    monkeypatch.setattr(server.llm, "step", stalled)


def test_a_batch_goes_on_after_a_restart_and_a_cancelled_one_keeps_its_results(tiny, tmp_path, monkeypatch):
    lines = [line(number, max_tokens=50 if number else 1) for number in range(2 * IN_FLIGHT)]
    with running(tiny(), workspace=tmp_path) as server:
        stall(server, monkeypatch)
        client = server.client
        cancelled, unstarted, resumed, lost = (start(client, lines) for _ in range(4))
        until(lambda: client.batches.retrieve(cancelled.id).request_counts.completed)
        assert [client.batches.cancel(each.id).status for each in (unstarted, cancelled)] == ["cancelled", "cancelling"]
        cancelled = finished(client, cancelled)
        assert cancelled.status == "cancelled"
        assert 0 < len(responses(client, cancelled.output_file_id)) == cancelled.request_counts.completed < len(lines)
        until(lambda: client.batches.retrieve(resumed.id).request_counts.completed)
        client.files.delete(lost.input_file_id)

    log = tmp_path / "batches" / resumed.id / "results.jsonl"
    before = json.loads(log.read_text().splitlines()[0])
    log.write_text(log.read_text() + '{"id": "cut short by a cra')
    with running(tiny(), workspace=tmp_path) as server:
        after = responses(server.client, finished(server.client, resumed).output_file_id)
        assert len(after) == len(lines) and after[before["custom_id"]] == before["response"]
        assert finished(server.client, lost).errors.data[0].code == "missing_file"
