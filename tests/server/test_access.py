import json
import socket

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import chat

import tutelage
from tutelage.options import ServeOptions
from tutelage.server.chat import ChatRequest
from tutelage.server.completions import CompletionRequest
from tutelage.server.ratings import FeedbackRequest
from tutelage.server.response_request import ResponseRequest

BODIES = {
    "chat/completions": (ChatRequest, {"messages": chat("Hi"), "max_tokens": 2}),
    "completions": (CompletionRequest, {"prompt": "Hi", "max_tokens": 2}),
    "responses": (ResponseRequest, {"input": "Hi", "max_output_tokens": 2}),
    "feedback": (FeedbackRequest, {"messages": chat("Hi", "Hello"), "rating": "up"}),
}
NAMES = (
    "type function name parameters role content user assistant format schema json_schema allowed_tools tools mode "
    "function_call function_call_output arguments required properties 7 \ud800"
)
WORDS = st.sampled_from(NAMES.split())
LEAVES = WORDS | st.none() | st.booleans() | st.integers(-3, 9) | st.sampled_from([10**30, 0.5, float("nan"), ""])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3))


@pytest.mark.parametrize("headers", [{"Origin": "https://site.example"}, {"Host": "site.example:8000"}], ids=str)
def test_other_sites_cannot_call_through_a_browser(ask, headers):
    with pytest.raises(openai.PermissionDeniedError):
        ask(extra_headers=headers)


def test_a_key_is_checked_when_there_is_one(serve):
    locked = serve(api_key="secret").client
    with pytest.raises(openai.AuthenticationError) as refusal:
        locked.models.list()
    assert refusal.value.code == "invalid_api_key"
    assert locked.with_options(api_key="secret").models.list().data


@pytest.mark.parametrize("given", ["options", "environment"])
def test_others_feedback_needs_the_admin_key(serve, monkeypatch, capsys, given):
    keys = {"api_key": "user-secret", "admin_key": "admin-secret"}
    for name, key in keys.items():
        monkeypatch.setenv(f"TUTELAGE_{name.upper()}", key if given == "environment" else "overridden")
    server = serve(**keys if given == "options" else {})

    def call(method, path="", token=None, key="user-secret", **body):
        headers = {"Authorization": f"Bearer {key}"} | ({"X-Feedback-Token": token * 16} if token else {})
        return server.http.request(method, f"/v1/feedback{path}", headers=headers, json=body or None)

    for token in "ab":
        call("POST", token=token, messages=chat("Hi", "Hello"), correction=token)
    assert call("GET", key="overridden").status_code == 401
    assert {call(*request).status_code for request in [("GET",), ("DELETE", "/1"), ("DELETE", "/1/rating")]} == {403}
    assert {call("DELETE", path, "b").status_code for path in ("/1", "/1/correction")} == {404}
    own = call("GET", token="b").json()
    assert ([entry["correction"] for entry in own["data"]], own["counts"]["corrections"]) == (["b"], 1)
    assert len(call("GET", key="admin-secret").json()["data"]) == 2
    shown = (
        (server.workspace / "feedback.db").read_text("latin-1") + repr(ServeOptions(**keys)) + str(capsys.readouterr())
    )
    assert not any(secret in shown for secret in (*keys.values(), "b" * 16))
    assert call("DELETE", "/2", "b").status_code == call("DELETE", "/1", key="admin-secret").status_code == 200


def test_a_completions_id_does_not_open_anothers_entry(serve):
    http, issued = serve(api_key="secret").http, f"chatcmpl-{'0' * 32}"

    def rate(token, completion_id, **body):
        headers = {"Authorization": "Bearer secret"} | ({"X-Feedback-Token": token * 16} if token else {})
        return http.post("/v1/feedback", headers=headers, json={"completion_id": completion_id, "rating": "up"} | body)

    for token, name in ("a", issued), (None, "ticket-1"), (None, issued.replace("0", "1")):
        rate(token, name, messages=chat("Hi", "Hello"), correction="Secret")
    assert {rate(token, name).status_code for token in ("b", None) for name in (issued, "ticket-1")} == {404}
    assert rate("b", issued, messages=chat("Hi", "Hello"), rating="down").json()["correction"] is None
    assert (
        rate("a", issued).json()["correction"] == rate(None, issued.replace("0", "1")).json()["correction"] == "Secret"
    )


@pytest.mark.parametrize("key", ["api_key", "admin_key"])
def test_either_key_alone_closes_the_list(serve, key):
    headers = {"Authorization": "Bearer secret" if key == "api_key" else "Bearer"}
    assert serve(**{key: "secret"}).http.get("/v1/feedback", headers=headers).status_code == 403
    with pytest.raises(tutelage.UserError, match=r"must be text\.$"):
        ServeOptions(**{key: 12345})


def test_an_oversized_body_and_an_unknown_route_get_openais_error(ask, server):
    with pytest.raises(openai.APIStatusError, match="over 4 MB"):
        ask("a" * 2**22)
    with pytest.raises(openai.NotFoundError, match="chat/completions"):
        server.client.embeddings.create(model="x", input="Hi")


def test_an_open_address_needs_a_key_and_a_busy_port_is_named(tiny):
    with pytest.raises(tutelage.UserError, match="needs --api-key"):
        tutelage.serve(tiny(), host="0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(tutelage.UserError, match="another --port"):
        tutelage.serve(tiny(), port=busy.getsockname()[1])


def test_only_the_page_and_health_need_no_key(serve):
    http = serve(api_key="secret").http
    assert {http.get(path).status_code for path in ("/", "/web/main.js", "/health")} == {200}
    assert {http.get(path).status_code for path in ("/metrics", "/v1/feedback", "/v1/responses/x")} == {401}
    assert http.get("/web/..%2Fapp.py").status_code == 401


def test_cors_opens_the_server_to_the_named_site_alone(serve, server):
    def allowed(http, origin):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        preflight = http.options("/v1/chat/completions", headers=asked).headers.get("access-control-allow-origin")
        return preflight == origin, http.get("/v1/models", headers={"Origin": origin}).status_code

    http = serve(cors="https://App.example/").http
    assert allowed(http, "https://app.example") == (True, 200)
    assert allowed(http, "https://other.example") == allowed(server.http, "https://app.example") == (False, 403)


def test_a_site_that_cors_lets_in_is_no_admin(serve):
    server = serve([], cors="*")
    for path in "files", "fine_tuning/jobs", "batches", "chat/completions", "traffic":
        origins = "https://app.example", server.url
        assert [server.http.get(f"/v1/{path}", headers={"Origin": each}).status_code for each in origins] == [403, 200]


@settings(max_examples=150)
@given(st.sampled_from(list(BODIES)), st.data())
def test_no_value_in_any_field_is_a_5xx(server, route, data):
    kind, usual = BODIES[route]
    odd = data.draw(st.dictionaries(st.sampled_from(sorted(kind.model_fields)), VALUES, min_size=1, max_size=2))
    response = server.http.post(f"/v1/{route}", content=json.dumps(usual | odd))
    assert response.status_code in (200, 400, 404), response.text
    assert response.status_code == 200 or set(response.json()["error"]) == {"message", "type", "param", "code"}
