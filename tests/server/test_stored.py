import sqlite3
from contextlib import closing

import openai
import pytest
from openai.types.chat import ChatCompletion
from tiny import chat

import tutelage
from tutelage.server.completion_store import CompletionStore, Selection


def create(client, content, **fields):
    return client.chat.completions.create(**{"model": "gpt-4", "messages": chat(content), "max_tokens": 5} | fields)


def test_a_stored_completion_outlives_the_server_and_is_erased_on_request(serve):
    server = serve()
    create(server.client, "Not kept", metadata={"team": "a"})
    assert server.client.chat.completions.list().data == [] and not server.workspace.exists()
    parts = [{"type": "text", "text": "A secret"}]
    whole = create(server.client, "", messages=[*chat("Hi", "Hello"), {"role": "user", "content": parts}], store=True)
    chunks = list(create(server.client, "Streamed", store=True, stream=True, metadata={"team": "b"}))

    completions = serve().client.chat.completions
    assert completions.retrieve(whole.id).to_dict() == whole.to_dict() | {"metadata": {}}
    streamed = ChatCompletion.model_validate(completions.retrieve(chunks[0].id).to_dict())
    assert streamed.choices[0].message.content == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    messages = [each.to_dict() for each in completions.messages.list(whole.id, limit=2)]
    assert [(each["content"], each["content_parts"]) for each in messages] == [
        ("Hi", None),
        ("Hello", None),
        (None, parts),
    ]

    def listed(**query):
        return [each.id for each in completions.list(limit=1, **query)]

    assert listed() == listed(model="gpt-4") == listed(model=whole.model) == [whole.id, streamed.id]
    assert (listed(order="desc"), listed(model="other")) == ([streamed.id, whole.id], [])
    assert completions.update(whole.id, metadata={"team": "a"}).metadata == {"team": "a"}
    assert [listed(metadata={"team": team}) for team in "abc"] == [[whole.id], [streamed.id], []]

    assert b"A secret" in (server.workspace / "completions.db").read_bytes()
    own = server.client.chat.completions
    assert [own.delete(each.id).deleted for each in own.list(limit=1)] == [True, True]
    assert not any(b"A secret" in path.read_bytes() for path in server.workspace.iterdir())
    assert server.http.post("/v1/feedback", json={"completion_id": whole.id, "rating": "up"}).status_code == 404
    for call in own.retrieve, own.delete:
        with pytest.raises(openai.NotFoundError):
            call(whole.id)


def test_anyone_may_store_but_only_the_admin_may_read(serve):
    client = serve(api_key="any", admin_key="admin").client
    key, own = create(client, "Hi", store=True).id, client.chat.completions
    for call in (
        own.retrieve,
        own.delete,
        own.messages.list,
        lambda key: own.update(key, metadata={}),
        lambda _: own.list(),
    ):
        with pytest.raises(openai.PermissionDeniedError):
            call(key)
    assert client.with_options(api_key="admin").chat.completions.retrieve(key).id == key


def test_the_oldest_make_way_at_the_limit(tmp_path):
    store = CompletionStore(tmp_path, 100_000)
    for number, size in enumerate([9_000] * 20 + [60_000]):
        store.add({"messages": chat("x" * size)}, {"id": str(number), "model": "m"})
        assert store.path.stat().st_size <= 100_000
    kept = [int(each.completion["id"]) for each in store.find(Selection(), 100)]
    assert kept == list(range(20 - len(kept), 20)) and len(kept) >= 7


def test_an_answer_is_sent_even_if_it_is_not_stored(serve, tmp_path):
    off = serve(store_mb=0)
    assert create(off.client, "Hi", store=True).choices and not off.workspace.exists()
    broken = serve()
    (broken.workspace / "completions.db").mkdir(parents=True)
    assert create(broken.client, "Hi", store=True).choices


def test_a_database_from_a_newer_version_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "completions.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(tutelage.UserError, match="newer Tutelage"):
        tutelage.serve(workspace=tmp_path, port=0)
