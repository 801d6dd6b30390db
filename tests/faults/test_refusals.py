"""What each stage refuses. None of it may cost a byte of what is there."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

import tutelage
from tutelage.backends.cpu.backend import CpuBackend
from tutelage.errors import UserError


@pytest.fixture
def refused(contents):
    @contextmanager
    def check(folder, message):
        before = contents(folder, but=())
        with pytest.raises(UserError, match=message):
            yield
        assert contents(folder, but=()) == before

    return check


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def test_resuming_with_other_options_or_data_names_the_difference(train, stage, finished, refused):
    with refused(finished, r"--lr was [\d.e-]+ and is now 0.5"):
        train(stage, finished, resume=True, lr=0.5)
    with refused(finished, "the data is not that of before"):
        train(stage, finished, resume=True, rows=3)
    with refused(finished, f"it is a run of `tutelage {stage}`"):
        train("dpo" if stage == "sft" else "sft", finished, resume=True)


def test_a_run_that_began_in_fp32_resumes_in_it_on_any_processor(train, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "training_precision", lambda _: "fp32")
    train("sft", tmp_path / "out", precision="auto")
    monkeypatch.setattr(CpuBackend, "training_precision", lambda _: "bf16")
    train("sft", tmp_path / "out", precision="auto", resume=True)
    assert json.loads((tmp_path / "out/run.json").read_text())["options"]["precision"] == "fp32"


def test_resuming_from_other_weights_is_refused(train, copy, tmp_path, refused):
    out, weights = train("sft", tmp_path / "out", model=copy).out, load_file(copy / "model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, copy / "model.safetensors")
    with refused(out, "the weights of .*model have changed"):
        train("sft", out, model=copy, resume=True)


def test_two_runs_cannot_write_one_folder(train, stage, unbroken, contents, during_step, refused, tmp_path):
    def second_run():
        for flag in "resume", "overwrite":
            with refused(tmp_path, "Another run is writing"):
                train(stage, tmp_path, **{flag: True})
        met.append(True)

    met, whole = [], unbroken(stage)
    during_step(2, second_run)
    assert contents(train(stage, tmp_path).out) == contents(whole)
    assert met


def test_two_jobs_cannot_write_one_file_of_answers(tiny, colours, tmp_path, monkeypatch):
    def answer(*_):
        return tutelage.answer(tiny(), colours, out=tmp_path / "answers.csv")

    monkeypatch.setattr("tutelage.workflows.answer.answer_all", answer)
    with pytest.raises(UserError, match="Another run is writing"):
        answer()


def test_out_may_not_be_the_starting_model_under_any_name(train, stage, finished, tmp_path, refused):
    (tmp_path / "link").symlink_to(finished)
    with refused(finished, "which this run reads"):
        train(stage, tmp_path / "link", model=finished, overwrite=True)


def test_out_may_not_be_any_other_model_that_is_read(train, unbroken, tmp_path, refused):
    tuned, scorer = (shutil.copytree(unbroken(stage), tmp_path / stage) for stage in ("sft", "reward"))
    for stage in "ppo", "grpo":
        with refused(scorer, "which this run reads"):
            train(stage, scorer, reward=str(scorer), overwrite=True)
    with refused(tuned, "which this run reads"):
        train("distill", tuned, teacher=str(tuned), overwrite=True)
    with refused(tuned, "which this run reads"):
        tutelage.quantize(tuned, out=tuned, overwrite=True)


def test_cut_off_weights_are_named_before_an_earlier_run_is_replaced(train, stage, finished, copy, refused):
    os.truncate(copy / "model.safetensors", 50_000)
    with refused(finished, r"model\.safetensors is damaged or cut off"):
        train(stage, finished, model=copy, overwrite=True)


def test_the_commands_that_train_nothing_name_cut_off_weights(copy, colours, tmp_path, refused):
    os.truncate(copy / "model.safetensors", 50_000)
    for command in (
        lambda: tutelage.evaluate(copy, colours),
        lambda: tutelage.answer(copy, colours, out=tmp_path / "answers.csv"),
        lambda: tutelage.quantize(copy, out=tmp_path / "small"),
        lambda: tutelage.export(copy, gguf=tmp_path / "a.gguf"),
        lambda: tutelage.serve(copy, port=0, workspace=tmp_path / "workspace"),
    ):
        with refused(tmp_path, r"model\.safetensors is damaged or cut off"):
            command()


@pytest.mark.parametrize(
    ("name", "trouble", "message"),
    [
        ("acme/none", None, "acme/none is neither a folder nor a model"),
        ("acme/model", "gated", "acme/model is gated"),
        ("acme/model", "down", "acme/model is not a folder, is not cached, and could not be downloaded"),
    ],
    ids=["unknown", "gated", "no network"],
)
def test_a_model_that_cannot_be_had_is_named(train, stage, finished, hub, refused, name, trouble, message):
    vars(hub).update({trouble: True} if trouble else {})
    with refused(finished, message):
        train(stage, finished, model=name, overwrite=True)


def test_with_no_network_a_model_works_if_its_weights_are_cached(
    train, hub, colours, unbroken, tmp_path, refused, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client tries again for 23 seconds
    earlier = shutil.copytree(unbroken("sft"), tmp_path / "earlier")
    tutelage.inspect(colours, model="acme/model")  # which needs no weights
    hub.down = True
    with refused(earlier, "is not cached, and could not be downloaded"):
        train("sft", earlier, model="acme/model", overwrite=True)
    hub.down = False
    online = train("sft", tmp_path / "online", model="acme/model").out
    hub.down = True
    offline = train("sft", tmp_path / "offline", model="acme/model").out
    assert (offline / "model.safetensors").read_bytes() == (online / "model.safetensors").read_bytes()


def test_a_commit_on_the_hub_stops_a_resume_only_if_it_changes_the_weights(train, hub, unbroken, tmp_path, refused):
    out, files = train("sft", tmp_path / "out", model="acme/model").out, hub.repos["acme/model"]["main"][1]
    hub.push(files | {"README.md": b"A new card"}, repo="acme/model")
    train("sft", out, model="acme/model", resume=True)
    hub.push(files | {"model.safetensors": (unbroken("sft") / "model.safetensors").read_bytes()}, repo="acme/model")
    with refused(out, "the weights of acme/model have changed"):
        train("sft", out, model="acme/model", resume=True)
