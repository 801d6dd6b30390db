"""A model's folder can be handed out: all that quotes a row is in the private folder beside it."""

import html
import json
import os
import shutil

import pytest
from tiny import write_rows

import tutelage
from tutelage.errors import UserError
from tutelage.feedback.erasure import forget_rows
from tutelage.formats.private import private_folder


def quoting(folder, text=b"Bike"):
    """The files that hold the rows' first word. A tokenizer may have it as a token."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "tokenizer.json")
    return {path.relative_to(folder).as_posix() for path in paths if text in path.read_bytes()}


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("tutelage.evals.drift.ANSWER_TOKENS", 2)


def test_no_row_is_in_the_models_folder_and_the_verdict_is_shown_again(train, stage, tmp_path):
    options = {"rows": 12, "tensorboard": True} | ({} if stage == "improve" else {"eval_rows": 4})
    result = train(stage, out := tmp_path / "desk", **options)
    assert not quoting(out)
    assert os.name == "nt" or (tmp_path / "desk.private").stat().st_mode & 0o777 == 0o700
    assert {path.name for path in out.iterdir() if path.is_dir()} <= {"adapter", "checkpoints", "tensorboard"}
    assert "Answers" not in (out / "report.html").read_text("utf-8")
    assert "sample" not in (out / "metrics.jsonl").read_text()
    for report in out / "report.html", result.report:
        page = html.unescape(report.read_text("utf-8"))
        assert result.verdict.headline in page and "<svg" in page and "<script" not in page
    if stage != "reward":
        assert result.verdict.samples
        assert "Answers to held-out prompts" in (tmp_path / "desk.private/report.html").read_text("utf-8")
    assert train(stage, out, resume=True, **options).verdict == result.verdict

    forget_rows(out)
    assert not quoting(tmp_path / "desk.private")
    again = train(stage, out, resume=True, **options).verdict
    assert (str(again), again.samples) == (str(result.verdict), [])


def test_a_new_run_does_not_take_the_cache_of_a_deleted_one(train, contents, tmp_path):
    shutil.rmtree(train("pretrain", tmp_path / "out").out)
    assert contents(train("pretrain", tmp_path / "out", rows=9).out) == contents(
        train("pretrain", tmp_path / "b", rows=9).out
    )


def test_a_run_inside_anothers_folder_keeps_its_rows_out_of_both(unbroken, tmp_path):
    outer = shutil.copytree(unbroken("sft"), tmp_path / "desk")
    assert private_folder(outer / "polite") == tmp_path / "desk.private/polite.private"


def test_a_private_folder_that_cannot_be_made_is_named_before_training(train, during_step, tmp_path):
    (tmp_path / "out.private").touch()
    during_step(1, lambda: 1 / 0)
    with pytest.raises(UserError, match=r"Could not make .*out\.private"):
        train("sft", tmp_path / "out")


@pytest.mark.parametrize("error", [UserError("Bike 3 is too long."), RuntimeError("Bike 3: out of memory")])
def test_a_failure_in_evaluating_keeps_the_run_and_resuming_tries_again(train, monkeypatch, capsys, tmp_path, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("tutelage.engine.engine.Engine.score", fail)
        result = train("sft", tmp_path / "out", eval_rows=2)
    assert result.verdict is None and str(error) in result.evaluation_error in capsys.readouterr().err
    assert json.loads((result.out / "run.json").read_text())["finished"]
    assert not quoting(result.out)
    weights = (result.out / "model.safetensors").read_bytes()
    assert train("sft", result.out, eval_rows=2, resume=True).verdict.rows == 2
    assert (result.out / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_held_out_rows_around_the_contexts_length_still_get_a_verdict(tiny, tmp_path, stage):
    def rows(name, lengths):
        answer = {"completion": "Ride on."} if stage == "sft" else {"chosen": "Ride on.", "rejected": "No."}
        return write_rows(tmp_path / name, [{"prompt": "猫" * (n // 3) + "7" * (n % 3 + 1)} | answer for n in lengths])

    model, data, held = tiny(max_position_embeddings=64), rows("a.jsonl", range(4)), rows("b.jsonl", range(30, 70))
    result = getattr(tutelage, stage)(data, model=model, eval_data=held, out=tmp_path / "out", steps=1)
    assert 0 < result.verdict.rows < 40


def test_rows_longer_than_the_serving_cache_are_cut_to_it(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "猫" * 1500}])
    model = tiny(max_position_embeddings=8192)
    assert tutelage.evaluate(model, data, max_length=8192, cache_mb=1, quant="none").rows == 1


def test_a_held_out_prompt_that_is_too_long_for_the_reward_model_is_still_scored(train, tiny, tmp_path):
    scorer = train("reward", tmp_path / "scorer", model=tiny(max_position_embeddings=64)).out
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "猫" * 25}])
    assert train("grpo", tmp_path / "out", reward=str(scorer), eval_data=held, eval_rows=1).verdict.rows == 1
