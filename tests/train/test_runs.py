"""Stopping, resuming, and what a run may do to a folder."""

import json
import shutil
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import edit_json, write_rows

import tutelage
from tutelage.errors import UserError
from tutelage.train.run import read_metrics


@pytest.fixture
def sft(tiny, colours, tmp_path):
    """Three epochs of ten rows, in nine steps."""

    def run(out="out", data=colours, **options):
        usual = {"model": tiny(), "max_rows": 10, "batch_size": 4, "epochs": 3, "eval_rows": 2, "precision": "fp32"}
        return tutelage.sft(data, out=tmp_path / out, **usual | options).out

    return run


def outcome(folder):
    losses = [(line["step"], line["loss"], line.get("eval_loss")) for line in read_metrics(folder)]
    return losses, (folder / "model.safetensors").read_bytes()


def checkpoints(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1, "augment": True}, {"full": True}], ids=str)
def test_ctrl_c_saves_first_and_the_resumed_run_equals_an_unbroken_one(sft, during_step, tmp_path, options):
    during_step(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sft(**options)
    assert checkpoints(tmp_path / "out") == [5]
    assert outcome(sft(resume=True, **options)) == outcome(sft("unbroken", **options))


def test_a_crash_resumes_from_the_last_checkpoint(sft, during_step, tmp_path):
    during_step(8, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sft(save_every=2)
    assert checkpoints(tmp_path / "out") == [4, 6]
    assert outcome(sft(resume=True)) == outcome(sft("unbroken"))


def test_a_run_that_is_resumed_past_its_best_step_still_saves_that_step(sft, during_step, tmp_path):
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": f"Q{n}", "completion": "Yes, we do."} for n in range(4)])
    held = write_rows(tmp_path / "b.jsonl", [{"prompt": "R", "completion": "No, not any"}])
    options = {"data": train, "eval_data": held, "epochs": 30, "full": True, "lr": 1e-2}
    unbroken = sft("unbroken", **options)
    metrics = read_metrics(unbroken)
    assert min(metrics, key=lambda line: line.get("eval_loss", 99))["step"] < len(metrics) - 1
    during_step(len(metrics) - 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sft(**options)
    assert outcome(sft(resume=True, **options)) == outcome(unbroken)


@pytest.mark.parametrize("change", [{"dropout": 0.1}, {"augment": True}, {"seed": 1}], ids=str)
def test_an_option_takes_effect_and_so_may_not_change_on_resuming(sft, change):
    assert outcome(sft()) != outcome(sft("other", **change))
    with pytest.raises(UserError, match=f"--{next(iter(change))} was"):
        sft(resume=True, **change)


def test_other_data_or_a_newer_format_is_refused_on_resuming(sft, colours, tmp_path):
    out, rows = sft(), list(map(json.loads, colours.read_text().splitlines()))
    with pytest.raises(UserError, match="the data is not that of before"):
        sft(data=write_rows(tmp_path / "less.jsonl", rows[1:]), resume=True)
    edit_json(out / "run.json", format_version=99)
    with pytest.raises(UserError, match="newer Tutelage"):
        sft(resume=True)


def test_a_folder_that_holds_something_else_is_never_overwritten(sft, tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "model")
    with pytest.raises(UserError, match="holds something else"):
        sft("model", overwrite=True)
    (sft() / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="holds an earlier run"):
        sft()
    out = sft(overwrite=True, full=True)
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "adapter").exists()


def test_tensorboard_reads_the_losses(sft):
    out = sft(tensorboard=True)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in read_metrics(out)])
