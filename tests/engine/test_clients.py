"""Our calls to a teacher or a judge, against an endpoint on loopback that misbehaves as real ones do."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from types import SimpleNamespace

import pytest
from tiny import chat, write_rows

import tutelage
from tutelage.data.rows import Row
from tutelage.engine.clients import Answer, EndpointClient, LocalClient
from tutelage.engine.sampling import Sampler
from tutelage.errors import UserError
from tutelage.formats.files import write_log
from tutelage.methods.journal import answer_all
from tutelage.text.messages import parse_messages

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def row(messages=None, tools=None):
    return Row("a:1", parse_messages(messages or chat("Hi")), tools, None, {})


def completion(content="Yes", finish="stop", usage=None, **message):
    return 200, {"choices": [{"message": {"content": content} | message, "finish_reason": finish}], "usage": usage}


def refusal(message, status=400, **headers):
    return status, {"error": {"message": message}}, headers


def call(arguments):
    return {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": arguments}}


@pytest.fixture
def remote():
    """`remote.reply(body)` gives a status, a body and perhaps headers, or None to drop the connection."""
    remote = SimpleNamespace(bodies=[], headers=[], reply=lambda body: completion())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            remote.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            remote.headers.append(self.headers)
            if reply := remote.reply(remote.bodies[-1]):
                self.send_response(reply[0])
                for name, value in dict(*reply[2:]).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        remote.url = f"http://127.0.0.1:{server.server_port}/v1"
        remote.connect = lambda: EndpointClient(remote.url, "large", "--teacher-model")
        remote.ask = lambda asked=None: next(remote.connect().answer([asked or row()], 16, 0, [0]))
        yield remote
        server.shutdown()


def test_a_greedy_request_has_a_limit_and_no_seed(remote):
    assert remote.ask() == Answer("Yes", "stop")
    assert remote.bodies == [{"model": "large", "messages": chat("Hi"), "max_tokens": 16, "temperature": 0}]


@pytest.mark.parametrize(
    "exhausted",
    [
        completion("", "length"),
        completion("Y", "length", {"completion_tokens_details": {"reasoning_tokens": 15}}),
        refusal("Could not finish the message because max_tokens or model output limit was reached."),
    ],
)
def test_a_reasoning_model_gets_the_fields_it_takes_and_room_to_reason(remote, exhausted):
    def reply(body):
        for name in "max_tokens", "temperature", "seed":
            if name in body:
                return refusal(f"Unsupported parameter: '{name}' is not supported with this model.")
        return exhausted if body["max_completion_tokens"] < 1000 else completion()

    remote.reply, endpoint = reply, remote.connect()
    assert list(endpoint.answer([row()] * 3, 16, 0.5, [1, 2, 3])) == [Answer("Yes", "stop")] * 3
    remote.bodies.clear()
    next(endpoint.answer([row()], 16, 0.5, [1]))
    assert len(remote.bodies) == 1


def test_retry_after_is_obeyed_and_a_dropped_connection_is_tried_again(remote):
    replies, times = [None, refusal("Slow down", 429, **{"Retry-After": "1.2"}), completion()], []
    remote.reply = lambda body: times.append(time.monotonic()) or replies.pop(0)
    assert remote.ask().text == "Yes"
    assert times[2] - times[1] >= 1.2  # the client's own delay would be at most 1 s


@pytest.mark.parametrize(
    "reply",
    [
        completion("The first step is", "content_filter"),
        completion("The first step is", "content_filter: RECITATION"),
        completion("The first step is", "error"),
        completion(None, "length", tool_calls=[call('{"what": "bi')]),
        (400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}),
        refusal("This model's maximum context length is 8 tokens. Lower max_tokens."),
    ],
)
def test_a_fragment_or_a_refused_prompt_is_no_answer(remote, reply):
    remote.reply = lambda body: reply
    answer = remote.ask()
    assert (answer.text, answer.calls, answer.ending in ("stop", "length"), len(remote.bodies)) == ("", (), False, 1)


@pytest.mark.parametrize("reply", [refusal("No such model"), (200, ["No such model"]), refusal("No such model", 307)])
def test_any_other_reply_ends_the_run_with_the_endpoints_words(remote, reply):
    remote.reply = lambda body: reply
    with pytest.raises(UserError, match="No such model"):
        remote.ask()


def test_tools_are_sent_and_the_calls_outlive_a_resume(remote, tmp_path):
    remote.reply = lambda body: completion(None, "tool_calls", tool_calls=[call('{"what": "bike"}')])
    history = [*chat("Hi"), {"role": "assistant", "tool_calls": [{"name": "find"}]}, {"role": "tool", "content": "0"}]
    first, again = (answer_all(remote.connect(), [row(history, TOOLS)], tmp_path / "log", 16, 0, 0) for _ in range(2))
    [sent] = remote.bodies
    assert sent["tools"] == TOOLS
    assert sent["messages"][1]["tool_calls"][0]["id"] == sent["messages"][2]["tool_call_id"]
    expected = {"role": "assistant", "content": "", "tool_calls": [call({"what": "bike"})]}
    assert first[0].message() == again[0].message() == expected


def test_a_student_is_trained_on_a_teachers_calls_and_not_on_a_filtered_fragment(remote, tiny, tmp_path, capsys):
    calling, filtered = completion(None, "tool_calls", tool_calls=[call("{}")]), completion("So", "content_filter")
    remote.reply = lambda body: filtered if body["messages"][0]["content"] == "Bike 0?" else calling
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat(f"Bike {n}?"), "tools": TOOLS} for n in range(4)])
    settings = {"model": str(tiny(max_position_embeddings=1024)), "steps": 1, "eval_rows": 0}
    tutelage.distill(data, teacher=remote.url, teacher_model="large", out=tmp_path / "out", **settings)
    assert "Left out: 1 prompt that the teacher did not answer." in capsys.readouterr().err


@pytest.mark.parametrize("key", [None, "ours"])
def test_nothing_of_the_users_openai_account_is_sent(remote, monkeypatch, key):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: private\nauthorization: Bearer private")
    monkeypatch.setenv("TUTELAGE_ENDPOINT_KEY", key or "")
    remote.ask()
    assert "private" not in str(remote.headers[0])
    assert remote.headers[0]["Authorization"] == (key and f"Bearer {key}")


def test_a_journal_of_version_1_resumes_in_any_process(remote, tmp_path):
    """The hash is the one that the first release computed for this job."""
    job = "3feab1c5d3483c9d61413b4e83aac1a93c86a3a40421436cf1ae9493c09bfe48"
    write_log(tmp_path / "log", [{"format_version": 1, "job": job}, ["Kept", "stop", ""]])
    rows = [row([{"role": "system", "content": "Be brief."}, *chat("Hi")], TOOLS), row(chat("Où?", "Here.", "猫"))]
    answers = answer_all(remote.connect(), rows, tmp_path / "log", 16, 0, 0)
    assert [answer.text for answer in answers] == ["Kept", "Yes"]


@pytest.mark.parametrize("cut", [0, 14, 29])
def test_a_local_teachers_calls_are_parsed_like_an_endpoints(tiny, monkeypatch, cut):
    llm = tutelage.load(tiny(max_position_embeddings=1024), quant="none")
    written = llm.encoder.call_format.written([("find", '{"what": "bike"}')])
    tokens = llm.encoder.tokenizer.ids(written[: len(written) - cut])
    script = cycle([*tokens, min(llm.encoder.stop_ids)])
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))

    [parsed] = LocalClient(llm, reads_calls=True).answer([row(chat("Hi"), TOOLS)], 200, 0, [0])
    if cut:
        assert parsed == Answer("", "the answer or its tool call is cut off or malformed")
    else:
        [own] = parsed.calls
        assert (parsed.text, own["function"]) == ("", {"name": "find", "arguments": {"what": "bike"}})
        [plain] = LocalClient(llm).answer([row(chat("Hi"), TOOLS)], 200, 0, [0])
        assert '{"what": "bike"}' in plain.text and not plain.calls
