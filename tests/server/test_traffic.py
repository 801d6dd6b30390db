"""--upstream. The provider is the `server` fixture, or a stub where a test must see or break the connection."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from tiny import chat, until

import tutelage
from tutelage.data.reader import read
from tutelage.options import ServeOptions
from tutelage.server.launch import _upstream_notice
from tutelage.server.traffic.masking import masked

TOOL = {"name": "mail", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
CALL = '<tool_call>{"name": "mail", "arguments": {"to": "%s"}}</tool_call>'


@pytest.fixture
def gateway(serve, server):
    return serve([], upstream=f"{server.url}/v1")


def create(server, content="Hi", **fields):
    usual = {"model": "gpt-4", "messages": chat(content), "max_tokens": 150, "temperature": 0}
    return server.client.chat.completions.create(**usual | fields)


def traffic(server, recorded=None):
    """Its status, once it has recorded this many calls."""
    until(lambda: recorded in (None, server.client.get("/traffic", cast_to=object)["recorded"]))
    return server.client.get("/traffic", cast_to=object)


def route(server, **body):
    return server.client.post("/traffic/routing", body=body, cast_to=object)


class Stub(BaseHTTPRequestHandler):
    """Answers with its server's `parts`, waiting at each Event among them."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append((self.path, self.headers, body))
        self.send_response(self.server.status)
        for name, value in self.server.sent_headers.items():
            self.send_header(name, value)
        self.end_headers()
        try:
            for part in self.server.parts:
                part.wait(30) if isinstance(part, threading.Event) else self.wfile.write(part)
        except OSError:
            self.server.hung_up = True

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as stub:
        stub.seen, stub.status, stub.parts, stub.hung_up = [], 200, [b"{}"], False
        stub.sent_headers, stub.url = {"content-type": "text/event-stream"}, f"http://127.0.0.1:{stub.server_port}/api"
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        yield stub
        stub.shutdown()


def chunk(text, finish=None):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'id': 'same', 'model': 'm', 'created': 1, 'choices': [choice]})}\n\n".encode()


def test_whole_and_streamed_calls_are_recorded_as_the_client_read_them(gateway, script):
    script("猫 says hi", "Streamed", CALL % "a" + "\n" + CALL % "b")
    whole = create(gateway, metadata={"team": "a"}, store=True)
    seen = [whole]
    for fields in {"stream_options": {"include_usage": True}}, {"tools": [{"type": "function", "function": TOOL}]}:
        with gateway.client.chat.completions.stream(model="gpt-4", messages=chat("Hi"), **fields) as stream:
            seen.append(stream.get_final_completion())
    assert traffic(gateway, recorded=3)["local"] == 0
    stored = list(gateway.client.chat.completions.list())
    assert stored[0].to_dict() == whole.to_dict() | {"metadata": {"team": "a"}}

    def facts(completion):
        [choice] = completion.choices
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        return completion.id, completion.usage, choice.finish_reason, choice.message.content, calls

    assert list(map(facts, stored)) == list(map(facts, seen))
    assert [(each[3], len(each[4])) for each in map(facts, stored)] == [("猫 says hi", 0), ("Streamed", 0), (None, 2)]


def test_responses_are_recorded_as_chats_and_other_routes_are_not(gateway, script):
    script("Hello", CALL % "a")
    client = gateway.client
    first = client.responses.create(model="gpt-4", instructions="Be brief.", input="Hi")
    with client.responses.stream(model="gpt-4", input="Mail", tools=[{"type": "function"} | TOOL]) as stream:
        second = stream.get_final_response()
    assert client.responses.create(model="gpt-4", input="And?", previous_response_id=first.id).output_text == "Hello"
    assert client.completions.create(model="gpt-4", prompt="Hi", max_tokens=2).choices
    with pytest.raises(openai.BadRequestError, match="temperature"):
        create(gateway, temperature=9)
    last = create(gateway, max_tokens=1)
    traffic(gateway, recorded=3)
    plain, calling, cut = client.chat.completions.list()
    assert [plain.id, calling.id, cut.id] == [first.id, second.id, last.id]
    assert [each.content for each in client.chat.completions.messages.list(first.id)] == ["Be brief.", "Hi"]
    assert plain.choices[0].message.content == "Hello"
    assert json.loads(calling.choices[0].message.tool_calls[0].function.arguments) == {"to": "a"}
    assert client.post("/traffic/export", cast_to=object)["rows"] == 2


def test_training_rows_are_masked_and_everything_can_be_erased(gateway, script, tmp_path):
    script('{"mail": "ann@example.com"}', CALL % "ann@example.com", "Never finished")
    client, secret = gateway.client, "I am ann@example.com, +44 20 7946 0958, card 4111 1111 1111 1111. Order 12345."
    create(gateway, messages=chat("Hi", "Hello", secret))
    create(gateway, "Write to me", model="gpt-5", tools=[{"type": "function", "function": TOOL}])
    create(gateway, max_tokens=2)
    traffic(gateway, recorded=3)

    def exported(**body):
        file = client.post("/traffic/export", body=body, cast_to=object)
        client.files.content(file["id"]).write_to_file(path := tmp_path / "rows.jsonl")
        return (file["rows"], file["left_out"]), read([path], ("answer",)).rows

    counts, (record, call) = exported()
    assert counts == (2, 1)
    assert [(turn["content"], turn.get("weight")) for turn in record.messages[1:]] == [
        ("Hello", 0),
        ("I am [EMAIL], [PHONE], card [CREDIT_CARD]. Order 12345.", None),
        ('{"mail": "[EMAIL]"}', None),
    ]
    assert call.messages[-1]["tool_calls"][0]["function"]["arguments"] == {"to": "[EMAIL]"} and call.tools
    counts, [unmasked] = exported(model="gpt-4", mask=False)
    assert (counts, unmasked.messages[2]["content"]) == ((1, 1), secret)
    with pytest.raises(openai.BadRequestError, match="Of 0 such local"):
        exported(source="local")

    uploaded = client.files.create(file=b"{}", purpose="fine-tune")
    assert client.delete("/traffic", cast_to=object)["deleted"]
    assert (traffic(gateway)["recorded"], client.files.list().data) == (0, [uploaded])
    assert not any(b"example.com" in path.read_bytes() for path in gateway.workspace.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(415) 555-2671 or 415-555-2671", "[PHONE] or [PHONE]"),
        ("电话+8613800138000，卡4111111111111111。", "电话[PHONE]，卡[CREDIT_CARD]。"),
        (r'{"note":"a\nann@example.com","card":4111111111111111}', r'{"note": "a\n[EMAIL]", "card": "[CREDIT_CARD]"}'),
        ('{"total":12.50,"ok":true}', None),
        ("Order 1234567890123456 on 2024-01-15, 1,234.56 in all, to 10005", None),
    ],
)
def test_masking_keeps_json_valid_and_other_numbers_as_they_are(text, expected):
    assert masked(text) == (expected or text)


def test_a_model_shadows_the_traffic_and_takes_it_over(serve, server, tiny, script):
    settings = {"model": tiny("qwen3"), "upstream": f"{server.url}/v1"}
    gateway, ours, theirs = serve(**settings), tiny("qwen3").name, server.llm.name
    script("Before", "red", "red", '{"a": 1, "b": 2}', '{"b":2,"a":1}', "green", "blue", "Long", "Other")
    assert create(gateway).model == theirs
    traffic(gateway, recorded=1)
    with pytest.raises(openai.NotFoundError, match=ours):
        route(gateway, mode="shadow", model="typo")
    route(gateway, mode="shadow", model=ours, replaces="gpt-4")
    answers = []
    for number in range(1, 4):  # the two models take turns with the script
        answers.append(create(gateway))
        until(lambda: traffic(gateway)["shadow"]["compared"] == number)  # noqa: B023
    too_long = "1 " * 150  # for our model, but not for the upstream's
    refused = create(gateway, too_long)
    create(gateway, model="gpt-5")
    until(lambda: traffic(gateway, recorded=6)["shadow"]["refused"])
    report = traffic(gateway)["shadow"]
    assert (report["compared"], report["refused"], report["waiting"]) == (3, 1, 0)
    assert 0 < report["agreement"]["low"] < report["agreement"]["value"] == 2 / 3 and 100 / 3 < report["chrf"] < 70
    [differs], [refusal] = report["disagreements"], report["refusals"]
    assert (differs["id"], differs["upstream"]["content"], differs["shadow"]["content"]) == (
        answers[2].id,
        "green",
        "blue",
    )
    assert refusal["id"] == refused.id and "context" in refusal["shadow"]

    route(gateway, mode="take_over", model=ours, replaces="gpt-4")
    for each in gateway, serve(**settings):
        assert create(each).model == each.client.responses.create(model="gpt-4", input="Hi").model == ours
        assert create(each, too_long).model == create(each, model="gpt-5").model == theirs
    assert "taken over those for gpt-4" in _upstream_notice(
        ServeOptions(upstream=settings["upstream"]), gateway.workspace
    )
    route(gateway, mode="record")
    assert (create(gateway).model, create(gateway, model=ours).model) == (theirs, ours)


def test_a_stream_is_passed_on_as_it_arrives_and_ends_with_its_client(serve, stub):
    gateway, read = serve([], upstream=stub.url), threading.Event()
    stub.parts = [chunk("One"), read, chunk(" two"), chunk("", "stop"), b"data: [DONE]\n\n"]
    for recorded in 1, 2:  # under the same id
        stream = create(gateway, stream=True)
        assert next(stream).choices[0].delta.content == "One"
        read.set()
        assert len(list(stream)) == 2
        traffic(gateway, recorded)
        read.clear()
    assert [each.choices[0].message.content for each in gateway.client.chat.completions.list()] == ["One two"] * 2

    stub.parts = (time.sleep(0.01) or chunk("On") for _ in range(3000))
    with create(gateway, stream=True) as stream:
        next(stream)
    until(lambda: stub.hung_up)
    assert traffic(gateway)["recorded"] == 2


def test_the_upstreams_failures_reach_the_client_and_are_not_recorded(serve, stub):
    gateway = serve([], upstream=stub.url)
    stub.parts, stub.sent_headers["content-length"] = [chunk("One")], "9999"
    with pytest.raises(openai.APIError, match="upstream failed"):
        list(create(gateway, stream=True))
    stub.status, stub.parts = 429, [b'{"error": {"message": "Slow down"}}']
    stub.sent_headers = {"retry-after": "7", "x-request-id": "theirs", "set-cookie": "a=b"}
    with pytest.raises(openai.RateLimitError, match="Slow down") as refusal:
        create(gateway)
    headers = refusal.value.response.headers
    assert (headers["retry-after"], refusal.value.request_id, headers.get("set-cookie")) == ("7", "theirs", None)
    stub.status, stub.sent_headers = 307, {"location": f"{stub.url}/elsewhere"}
    assert gateway.http.post("/v1/chat/completions", json={"model": "gpt-4"}).status_code == 307
    assert len(stub.seen) == 3 and not any(headers["cookie"] for _, headers, _ in stub.seen)
    assert traffic(gateway)["recorded"] == 0

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(openai.InternalServerError, match=r"502.*upstream failed"):
            create(serve([], upstream=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))


def test_the_upstream_gets_the_apps_key_or_its_own_and_never_the_servers(serve, stub, monkeypatch):
    def sent(server, key):
        body = b'{"model":  "text-embedding"}'
        server.http.post("/v1/embeddings?x=1", content=body, headers={"Authorization": f"Bearer {key}", "Cookie": "a"})
        path, headers, received = stub.seen[-1]
        assert (path, received, headers["cookie"]) == ("/api/embeddings", body, None)
        return headers["authorization"]

    open_server = serve([], upstream=stub.url, admin_key="admin")
    assert (sent(open_server, "sk-app"), sent(open_server, "admin")) == ("Bearer sk-app", None)
    monkeypatch.setenv("TUTELAGE_UPSTREAM_KEY", "sk-operator")
    locked = serve([], upstream=stub.url, api_key="any", admin_key="admin")
    assert sent(locked, "any") == "Bearer sk-operator"
    assert locked.http.post("/v1/embeddings", json={"model": "m"}).status_code == 401
    for method, path in ("GET", ""), ("DELETE", ""), ("POST", "/export"), ("POST", "/routing"):
        assert (
            locked.http.request(method, f"/v1/traffic{path}", headers={"Authorization": "Bearer any"}).status_code
            == 403
        )
    with pytest.raises(openai.NotFoundError):
        locked.client.post("/organization/invites", body={"model": "m"}, cast_to=object)
    looped = {"Authorization": "Bearer any", "Via": stub.seen[-1][1]["via"]}
    assert locked.http.post("/v1/embeddings", json={"model": "m"}, headers=looped).status_code == 508
    assert len(stub.seen) == 3


def test_recording_is_announced_and_can_be_turned_off(serve, server, tmp_path):
    url = f"{server.url}/v1"
    assert f"RECORDED in {tmp_path}, up to 256 MB" in _upstream_notice(ServeOptions(upstream=url), tmp_path)
    gateway = serve([], upstream=url, store_mb=0)
    assert create(gateway, max_tokens=2).choices and traffic(gateway)["recorded"] == 0
    assert not gateway.workspace.exists()


@pytest.mark.parametrize(
    "url", ["api.example/v1", "file:///v1", "https://me:secret@api.example", "https://a?key=secret"]
)
def test_an_upstream_is_an_address_with_no_key_in_it(url):
    with pytest.raises(tutelage.UserError, match="TUTELAGE_UPSTREAM_KEY") as refusal:
        ServeOptions(upstream=url)
    assert "secret" not in str(refusal.value)
