import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from tiny import chat, make_model, until

import tutelage
from tutelage.feedback.entries import Entries
from tutelage.feedback.export import lines_of
from tutelage.feedback.promotions import Promotions
from tutelage.feedback.training_rows import training_rows
from tutelage.feedback.workspace import Workspace


def complete(server, content="Hi", **fields):
    return server.client.chat.completions.create(model="", messages=chat(content), max_tokens=12, **fields)


def rate(server, **fields):
    return server.http.post("/v1/feedback", json=fields)


def test_only_what_is_rated_reaches_the_disk_and_deleting_removes_it(serve):
    server = serve()
    complete(server, "never rated")
    completion = complete(server, "Robert'); DROP TABLE feedback;--", n=2)
    assert server.http.get("/v1/feedback").json()["data"] == []
    assert not server.workspace.exists()
    entry = rate(server, completion_id=completion.id, choice=1, rating="up").json()
    assert entry["answer"]["content"] == completion.choices[1].message.content
    stored = (server.workspace / "feedback.db").read_bytes
    assert (b"Robert'); DROP" in stored(), b"never rated" in stored()) == (True, False)
    assert [server.http.delete(f"/v1/feedback/{entry['id']}").status_code for _ in range(2)] == [200, 404]
    assert b"Robert" not in stored()


def test_more_feedback_on_one_answer_updates_its_entry(serve):
    server = serve()
    response = server.client.responses.create(model="", input="Hi", max_output_tokens=5)
    rate(server, completion_id=response.id, rating="up")
    rate(server, completion_id=response.id, correction="Hello!")
    rate(server, completion_id=response.id, messages=chat("Hi", response.output_text), rating="down")
    listed = server.http.get("/v1/feedback").json()
    assert [(entry["rating"], entry["correction"]) for entry in listed["data"]] == [("down", "Hello!")]
    assert listed["counts"] == {"up": 0, "down": 1, "corrections": 1, "comparisons": 0}


def test_a_changed_vote_replaces_the_first_however_it_is_sent(serve):
    server = serve()

    def votes():
        found = server.http.get("/v1/feedback").json()["data"]
        for entry in found:
            server.http.delete(f"/v1/feedback/{entry['id']}")
        return [entry["rating"] or entry["answer"]["content"] for entry in found]

    for rating in "up", "down":
        rate(server, messages=chat("Hi", "Hello"), rating=rating)
    assert votes() == ["down"]
    for rating, system in ("up", [{"role": "system", "content": "Be brief."}]), ("down", []):
        rate(server, completion_id="a", messages=[*system, *chat("Hi", f"Hello{' ' * len(system)}")], rating=rating)
    assert votes() == ["down"]
    for winner, loser in "AB", "BA":
        rate(server, completion_id=winner, messages=chat("Hi", winner), rejected=loser)
    assert votes() == ["B"]
    first, second = complete(server, seed=1, temperature=1), complete(server, seed=2, temperature=1)
    for winner, loser in (first, second), (second, first):
        rate(server, completion_id=winner.id, rejected_id=loser.id)
    assert votes() == [second.choices[0].message.content]

    for person in "user", "completion_id":
        for name, rating in ("ann", "up"), ("bob", "down"):
            rate(server, messages=chat("Hi", "Hello"), rating=rating, **{person: name})
        assert votes() == ["down", "up"]
    for name, rating in ("ann", "up"), ("bob", "up"), ("bob", "down"):
        rate(server, completion_id="shared", messages=chat("Hi", "Hello"), rating=rating, user=name)
    assert votes() == ["down", "up"]
    for _ in "ann", "bob":
        winner, loser = complete(server, seed=1, temperature=1), complete(server, seed=2, temperature=1)
        rate(server, completion_id=winner.id, rejected_id=loser.id)
    assert len(votes()) == 2
    for correction in "One", "Two", "Two":
        rate(server, messages=chat("Hi", "Hello"), correction=correction)
    assert len(votes()) == 2


def test_a_correction_is_withdrawn_from_the_database_and_from_exports(serve):
    server = serve()
    entry = rate(server, messages=chat("Private?", "No"), rating="down", correction="Secret").json()["id"]
    rate(server, messages=chat("Other?", "Yes"), rating="up")
    tutelage.export_feedback(workspace=server.workspace, out=(export := server.workspace / "old/rows.jsonl"))

    def held():
        stored = b"".join(path.read_bytes() for path in server.workspace.rglob("*.*"))
        return [word for word in ("Private", "Secret") if word.encode() in stored], export.read_text().count("\n")

    assert held() == (["Private", "Secret"], 3)
    left = server.http.delete(f"/v1/feedback/{entry}/correction").json()
    assert (left["rating"], left["correction"], held()) == ("down", None, (["Private"], 2))
    rate(server, messages=chat("Private?", "No"), rating="up")
    assert server.http.delete(f"/v1/feedback/{entry}/rating").json()["deleted"]
    assert held() == ([], 1)


def test_an_answer_whose_call_was_cut_off_gives_no_row(server, script):
    script('Well.<tool_call>{"name": "look", "arguments": {"at": "' + "far " * 99)
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    cut = server.client.chat.completions.create(model="", messages=chat("Cut?"), tools=tools, max_tokens=90)
    assert (cut.choices[0].finish_reason, cut.choices[0].message.content) == ("length", "Well.")
    entries = Entries(server.models.workspace)
    for vote in {"rating": "up"}, {"rejected": "No."}:
        entry = entries.get(rate(server, completion_id=cut.id, **vote).json()["id"])
        assert (training_rows([entry]), [line for line in lines_of([entry]) if b"Well." in line]) == ([], [])


def test_a_deleted_conversation_leaves_the_servers_memory(server):
    winner, loser, unnamed, other = (complete(server, "Forget", seed=seed, temperature=1) for seed in range(4))
    entries = [
        rate(server, completion_id=winner.id, rejected_id=loser.id),
        rate(server, messages=chat("Forget", unnamed.choices[0].message.content), rating="up"),
    ]
    for entry in entries:
        server.http.delete(f"/v1/feedback/{entry.json()['id']}")
    statuses = [
        rate(server, completion_id=each.id, rating="up").status_code for each in (winner, loser, unnamed, other)
    ]
    assert statuses == [404, 404, 404, 200]


def test_an_expired_id_is_a_404_and_messages_still_work(serve):
    server = serve(recent_mb=1, window=64)
    first, *_, last = (complete(server, "word " * 30_000) for _ in range(8))
    assert [rate(server, completion_id=each.id, rating="up").status_code for each in (first, last)] == [404, 200]
    assert rate(server, messages=chat("Hi", "Hello"), rating="up").status_code == 200


def test_a_comparison_takes_two_answers_to_one_conversation(server):
    better, worse, other = complete(server), complete(server), complete(server, "Bye")
    entry = rate(server, completion_id=better.id, rejected_id=worse.id).json()
    assert entry["rejected"]["content"] == worse.choices[0].message.content
    assert rate(server, completion_id=better.id, rejected_id=other.id).json()["error"]["param"] == "rejected_id"
    assert entry["rejected_model"] == worse.model


def test_a_tie_replaces_a_preference_and_deleting_it_erases_that_from_exports(serve):
    server = serve()
    rate(server, messages=chat("Hi", "A"), rejected="B")
    export = tutelage.export_feedback(workspace=server.workspace, out=server.workspace / "rows.jsonl")
    tie = rate(server, messages=chat("Hi", "B"), rejected="A", rejected_model="old", tie=True).json()
    assert (server.http.get("/v1/feedback").json()["data"], tie["tie"], tie["rejected_model"]) == ([tie], True, "old")
    server.http.delete(f"/v1/feedback/{tie['id']}")
    assert export.read_text() == ""


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"rating": "up"}, "completion_id"),
        ({"messages": chat("Hi", "Hello"), "rating": "great"}, "rating"),
        ({"messages": chat("Hi", "Hello"), "correction": " "}, "rating"),
        ({"messages": chat("Hi"), "rating": "up"}, "messages"),
        ({"messages": chat("Hi", "Hello"), "tie": True}, "tie"),
    ],
)
def test_feedback_that_says_nothing_is_refused(server, fields, param):
    response = rate(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_the_list_is_paged_newest_first(serve):
    server = serve()
    for number in range(3):
        rate(server, messages=chat(f"Question {number}"), correction="Answer")
    first, second = (server.http.get(f"/v1/feedback?limit=2{after}").json() for after in ("", "&after=2"))
    assert [([entry["id"] for entry in page["data"]], page["has_more"]) for page in (first, second)] == [
        ([3, 2], True),
        ([1], False),
    ]


@pytest.mark.parametrize(
    ("statement", "words"), [("PRAGMA user_version = 99", "newer"), ("PRAGMA application_id = 1", "another")]
)
def test_a_database_that_is_not_ours_to_read_is_refused(tiny, tmp_path, statement, words):
    Workspace(tmp_path).write("SELECT 1")
    with closing(sqlite3.connect(tmp_path / "feedback.db")) as database:
        database.execute(statement)
    with pytest.raises(tutelage.UserError, match=words):
        tutelage.serve(tiny(), workspace=tmp_path, port=0)


def test_a_promotion_and_a_rollback_drop_no_request(serve, tiny):
    old, new, server, done = tiny(), tiny("qwen3"), serve(), threading.Event()

    def keep_asking(_):
        names = []
        while not done.is_set():
            *_, last = complete(server, stream=True, logit_bias={"2": -100})
            names += [last.model] if last.choices[0].finish_reason == "length" else ["cut"]
        return names

    with ThreadPoolExecutor(3) as pool:
        asked = pool.map(keep_asking, range(3))
        try:
            assert Promotions(server.models.workspace).promote(str(old), str(new)).state == "switched"
            assert complete(server, seed=1).choices[0].message.content == tutelage.load(new).chat(
                "Hi", seed=1, max_tokens=12
            )
            assert serve().llm.name == new.name  # as after a restart
            assert tutelage.rollback(workspace=server.workspace).state == "switched"
            until(lambda: complete(server).model == old.name)
        finally:
            done.set()
        assert {name for names in asked for name in names} == {old.name, new.name}
    with pytest.raises(tutelage.UserError, match="no promotion"):
        tutelage.rollback(workspace=server.workspace)


def test_a_model_that_does_not_load_is_not_promoted(serve, tiny, tmp_path):
    server, broken = serve(), make_model(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")
    promotions = Promotions(server.models.workspace)
    with pytest.raises(tutelage.UserError, match="damaged"):
        promotions.promote(str(tiny()), str(broken))
    assert (complete(server).model, promotions.standing()) == (tiny().name, [])
