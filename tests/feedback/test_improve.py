import hashlib
import json
import math
import os
import pickle
import random
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
from tiny import chat

import tutelage
from tutelage.cli import main
from tutelage.evals.feedback import decide
from tutelage.evals.intervals import Estimate
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Score
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.erasure import erase_copies
from tutelage.feedback.promotions import Promotions
from tutelage.feedback.training_rows import digest, is_held_out, training_rows
from tutelage.feedback.version_1 import matches_digest
from tutelage.feedback.workspace import Workspace
from tutelage.train.run import read_metrics
from tutelage.workflows.replay import replay_rows

QUESTIONS = [f"Ticket {number}?" for number in range(100)]
FIRST_LOSS = {"comparisons": math.log(2), "thumbs": 0.5}


@pytest.fixture(autouse=True)
def no_server(monkeypatch):
    monkeypatch.setattr("tutelage.feedback.promotions.NOTICE_SECONDS", 0)


@pytest.fixture
def teach(give):
    def thank_and_never_refuse(*kinds):
        for number, question in enumerate(QUESTIONS):
            match kinds[number % len(kinds)]:
                case "corrections":
                    give(question, "No.", correction="Thanks!")
                case "comparisons":
                    give(question, "Thanks!", rejected="No.")
                case "thumbs":
                    give(question, "Thanks!" if number % 2 else "No.", rating="up" if number % 2 else "down")

    return thank_and_never_refuse


@pytest.mark.parametrize(
    "kinds", [["corrections"], ["comparisons"], ["thumbs"], ["corrections", "comparisons", "thumbs"]], ids="+".join
)
def test_each_kind_of_feedback_makes_a_better_model(teach, tiny, workspace, tmp_path, kinds):
    teach(*kinds)
    result = tutelage.improve(
        tiny(), workspace=workspace, out=tmp_path / "new", promote=True, epochs=1, precision="fp32"
    )
    assert result.verdict.outcome == "better"
    assert Promotions(Workspace(workspace)).in_place_of(str(tiny())) == str(tmp_path / "new")
    if kinds[0] in FIRST_LOSS:
        assert read_metrics(result.out)[0]["loss"] == pytest.approx(
            FIRST_LOSS[kinds[0]], abs=0.03 * (kinds == ["thumbs"]) + 1e-4
        )


def test_random_ratings_are_not_promoted(give, tiny, workspace, tmp_path, capsys):
    coin = random.Random(0)
    for question in QUESTIONS:
        give(question, coin.choice(["Thanks!", "No.", "Maybe so."]), rating=coin.choice(["up", "down"]))
    main(
        [
            "improve",
            str(tiny()),
            "--workspace",
            str(workspace),
            "--out",
            str(tmp_path / "new"),
            "--promote",
            "--epochs",
            "1",
        ]
    )
    said = capsys.readouterr().out
    assert "not enough evidence" in said
    assert "It was not promoted." in said
    assert Promotions(Workspace(workspace)).standing() == []


def test_thumbs_of_one_kind_prove_nothing(give, tiny, workspace, tmp_path):
    for question in QUESTIONS[:20]:
        give(question, "Thanks!", rating="up")
    result = tutelage.improve(tiny(), workspace=workspace, out=tmp_path / "new", promote=True)
    assert (result.verdict.outcome, result.out, result.switch) == ("not enough evidence", None, None)


def test_a_second_round_builds_on_the_first_and_on_earlier_data(
    teach, give, tiny, colours, workspace, tmp_path, capsys
):
    data = shutil.copy(colours, tmp_path / "colours.jsonl")
    tuned = tutelage.sft(data, model=tiny(), out=tmp_path / "tuned", steps=10).out
    teach("corrections")
    first = {"workspace": workspace, "out": tmp_path / "first", "epochs": 1}
    verdict = tutelage.improve(tuned, **first).verdict
    assert "of the model's earlier training data" in capsys.readouterr().err
    assert verdict.earlier.change.value < 0.1

    give("Asked since", "No.", correction="Thanks!")
    assert tutelage.improve(tuned, resume=True, promote=True, **first).switch.new == str(tmp_path / "first")
    with pytest.raises(tutelage.UserError, match="kept for a rollback"):
        tutelage.improve(tuned, workspace=workspace, out=tuned, overwrite=True)
    second = tutelage.improve(tuned, workspace=workspace, out=tmp_path / "second", steps=1).out
    assert json.loads((second / "run.json").read_text())["options"]["model"] == str(tmp_path / "first")

    assert list(map(len, replay_rows(str(second)))) == [90, 10]
    data.write_text(data.read_text().replace("red", "pink"))
    assert replay_rows(str(second)) == ([], [])


def test_a_deleted_rating_leaves_the_reports_and_blocks_no_promotion(teach, tiny, workspace, tmp_path):
    teach("corrections")
    options = {"workspace": workspace, "out": tmp_path / "new", "epochs": 1}
    asked = tutelage.improve(tiny(), **options).verdict.samples[0].prompt

    def copies():
        return {path.name for path in tmp_path.rglob("*.*") if path.is_file() and asked.encode() in path.read_bytes()}

    assert copies() == {"feedback.db", "report.html", "samples.json"}
    entries = Entries(Workspace(workspace))
    entry = entries.get(QUESTIONS.index(asked) + 1)
    entries.delete(entry.id)
    erase_copies(Workspace(workspace), entry, tiny())
    assert copies() == set()
    result = tutelage.improve(tiny(), resume=True, promote=True, **options)
    assert (result.switch.new, result.report.exists()) == (str(tmp_path / "new"), True)


@pytest.mark.parametrize("change", ["none", "deletion", "digest of version 1"])
def test_an_unfinished_run_goes_on_unless_its_feedback_was_withdrawn(give, tiny, workspace, tmp_path, capsys, change):
    for question in "Ticket 1?", "Ticket 2?":
        give(question, "No.", correction="Thanks!")
    options = {"workspace": workspace, "out": tmp_path / "new", "steps": 2, "save_every": 1}
    tutelage.improve(tiny(), **options)
    record = json.loads((path := tmp_path / "new/run.json").read_text()) | {"finished": False}
    if change == "deletion":
        Entries(Workspace(workspace)).delete(1)
    elif change != "none":
        record["data"] = dict.fromkeys(
            record["data"], "b9e7b5274ab1a675fe3baf8f8fbc753b6a4e67e360ef45bb9b88ea4f2d68e9d8"
        )
    path.write_text(json.dumps(record))
    tutelage.improve(tiny(), resume=True, **options)
    said = capsys.readouterr().err
    assert ("starts again" in said, "Resuming" in said) == (change == "deletion", change != "deletion")
    assert json.loads(path.read_text())["finished"]


def test_the_digest_is_the_same_in_every_process():
    cut = [{"role": "assistant", "content": f"Answer {number}, bu", "finish_reason": "length"} for number in range(20)]
    rows = training_rows([Entry("tiny", chat("Hi"), None, better, rejected=worse) for better, worse in pairwise(cut)])
    code = "import pickle, sys, tutelage.feedback.training_rows as l\n"
    code += "r = pickle.load(sys.stdin.buffer); print(l.digest(r), r)"
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", code], input=pickle.dumps(rows), env=os.environ | {"PYTHONHASHSEED": seed}
        ).split(maxsplit=1)
        for seed in ("1", "2")
    ]
    assert {found.decode() for found, _ in runs} == {digest(rows)}
    assert runs[0][1] != runs[1][1]  # these seeds do order the set differently
    assert all(matches_digest(hashlib.sha256(text.strip()).hexdigest(), rows) for _, text in runs)
    assert not matches_digest(hashlib.sha256(b"other rows").hexdigest(), [])


def test_votes_on_one_answer_add_up_and_a_prompt_stays_on_its_side(give, workspace):
    for voter, rating in enumerate(["down", "up", "up"]):
        give("Hi", "Liked", rating=rating, voter=str(voter))
    for voter, rating in enumerate(["up", "down"]):
        give("HI ", "Disputed", rating=rating, voter=str(voter))
    give(" hi", "Wrong", correction="Right")
    rows = training_rows(Entries(Workspace(workspace)).required())
    assert [(row.answers[0], row.label) for row in rows] == [("Right", None), ("Liked", True)]
    assert len(set(map(is_held_out, rows))) == 1


def changed(value, margin, before=1.0):
    return Score(
        Estimate(before + value, None, None),
        Estimate(before, None, None),
        Estimate(value, value - margin, value + margin),
    )


@pytest.mark.parametrize(
    ("metrics", "outcome"),
    [
        ({"thumbs": changed(0.21, 0.2)}, "better"),
        ({"thumbs": changed(0.21, 0.2), "agreement": changed(0, 0.2)}, "not enough evidence"),
        ({"thumbs": changed(0.3, 0.2), "corrections": changed(0.3, 0.2)}, "worse"),
        ({"thumbs": changed(0.3, 0.2), "earlier": changed(0.1, 0.05)}, "better"),
        ({"thumbs": changed(0.3, 0.2), "earlier": changed(0.3, 0.05)}, "worse"),
        ({"thumbs": changed(0.3, 0.2), "drift": Estimate(3, 2.5, 3.5)}, "worse"),
        ({}, "not enough evidence"),
    ],
)
def test_what_decides(metrics, outcome):
    scores = {name: score for name, score in metrics.items() if name != "drift"}
    assert decide(EvalReport("new", "old", "none", 50, metrics=scores, drift=metrics.get("drift")))[0] == outcome
