"""Kills and full disks. benchmarks/kills.py does the same at length, at random moments."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from tiny import until

import tutelage
from tutelage.errors import UserError
from tutelage.formats import files
from tutelage.formats.hub import locate
from tutelage.formats.private import private_folder
from tutelage.train.checkpoints import Checkpoints
from tutelage.train.run import read_metrics

resource = pytest.importorskip("resource")


@contextmanager
def crashes(folder):
    """Gives what a kill would leave of a folder and its private one, just before each file is renamed or deleted."""
    left = []

    def before(name, change, *paths, **keywords):
        if keywords.get("dir_fd") or (str(paths[-1]).startswith(str(folder)) and os.path.lexists(paths[0])):
            copy = shutil.copytree(folder, folder.with_name(f"crash-{len(left)}"))
            if private_folder(folder).exists():
                shutil.copytree(private_folder(folder), private_folder(copy))
            left.append((f"{name} {os.path.relpath(paths[-1], folder)}", copy))
        return change(*paths, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, partial(before, name, getattr(os, name)))
        yield left


@contextmanager
def room_for(size):
    """No file may grow past this many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def losses(folder):
    return [(line["step"], line["loss"]) for line in read_metrics(folder)]


def test_a_kill_at_any_write_resumes_to_the_same_files(train, stage, unbroken, contents, tmp_path):
    """The stages share the code that writes a model, so only SFT is cut at each of those files."""
    with crashes(tmp_path / "out") as left:
        train(stage, tmp_path / "out")
    own = "step-00000002", " config.json", "start/config.json", "corpus/train", "teacher/"
    writes = [(moment, out) for moment, out in left if "unlink" not in moment or "step-" in moment]
    chosen = [(moment, out) for moment, out in writes if stage == "sft" or any(part in moment for part in own)]
    assert len(chosen) >= 2
    for moment, out in chosen:
        train(stage, out, resume=True)
        assert contents(out).items() >= contents(unbroken(stage)).items(), moment
        assert losses(out) == losses(unbroken(stage)), moment


def test_a_kill_while_overwriting_leaves_one_whole_model_and_resumes(train, unbroken, contents, tmp_path):
    def model_in(folder):
        files = contents(locate(folder).folder)
        return {name: data for name, data in files.items() if not name.startswith((".", "checkpoints"))}

    with crashes(out := shutil.copytree(unbroken("sft"), tmp_path / "out")) as left:
        train("sft", out, overwrite=True, full=True)
    old, new = model_in(unbroken("sft")), model_in(out)
    found = [[old, new].index(model_in(copy)) for _, copy in left]
    assert found == sorted(found) and set(found) == {0, 1}
    for moment, copy in [*left[1::6], left[-4]]:
        train("sft", copy, resume=True, full=True)
        assert contents(copy) == contents(out), moment


def test_what_a_kill_left_of_a_checkpoint_is_deleted(train, unbroken, contents, tmp_path):
    out = shutil.copytree(unbroken("sft"), tmp_path / "out")
    (out / "checkpoints/.step-00000007.safetensors.partial").write_bytes(b"half")
    train("sft", out, resume=True)
    assert contents(out) == contents(unbroken("sft"))


@pytest.mark.parametrize("stage", ["ppo", "grpo"])
def test_a_run_that_a_guard_stopped_stays_stopped(train, stage, contents, tmp_path):
    options = {"steps": 8, "max_kl": 1e-9, "kl": 0.1, "lr": 0.01}
    with crashes(tmp_path / "out") as left:
        whole = train(stage, tmp_path / "out", **options)
    assert whole.stopped and len(losses(whole.out)) < 8
    resumed = train(stage, dict(left)["replace config.json"], resume=True, **options)
    assert (resumed.stopped, contents(resumed.out)) == (whole.stopped, contents(whole.out))


def test_a_killed_quantize_is_run_again_with_no_flag(tiny, contents, monkeypatch, tmp_path):
    monkeypatch.setattr("tutelage.workflows.quantize_texts.CHECK_TOKENS", 16)
    with crashes(tmp_path / "out") as left:
        tutelage.quantize(tiny(), out=tmp_path / "out")
    for moment in "replace model.quantized.safetensors", "replace config.json":
        tutelage.quantize(tiny(), out=dict(left)[moment])
        assert contents(dict(left)[moment]) == contents(tmp_path / "out")


def test_a_real_kill_frees_the_folder_and_resumes(tiny, colours, tmp_path):
    options = {"model": tiny(), "steps": 12, "save_every": 1, "eval_rows": 0, "precision": "fp32", "batch_size": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "tutelage", "sft", colours, "--out", tmp_path / "out", *flags]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # on some processors, their number changes the rounding
    with subprocess.Popen(command, env=os.environ | threads) as run:
        until(lambda: any(tmp_path.glob("out/checkpoints/step-*")))
        run.kill()
    assert run.returncode == -signal.SIGKILL
    outs = (tutelage.sft(colours, out=tmp_path / name, resume=True, **options).out for name in ("out", "unbroken"))
    assert len({(out / "model.safetensors").read_bytes() for out in outs}) == 1


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, stage, unbroken, contents, monkeypatch, tmp_path):
    save, out = Checkpoints.save, tmp_path / "out"

    def second_fails(checkpoints, step, *rest):
        with room_for(20_000 if step == 2 else 2**30):
            save(checkpoints, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"step-00000002.* the disk has room"):
        patch.setattr("tutelage.train.checkpoints.Checkpoints.save", second_fails)
        train(stage, out)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000001.safetensors"]
    assert contents(train(stage, out, resume=True).out) == contents(unbroken(stage))


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "adapter_model", "model.safetensors", "report.html"])
def test_a_disk_that_fills_at_any_other_file_is_named_too(train, unbroken, contents, monkeypatch, tmp_path, name):
    writing, out = files.writing, tmp_path / "out"

    @contextmanager
    def filling(path):
        with room_for(10 if path.name.startswith(name) else 2**30), writing(path):
            yield

    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{name}.* the disk has room"):
        patch.setattr("tutelage.formats.files.writing", filling)
        train("sft", out)
    assert contents(train("sft", out, resume=True).out) == contents(unbroken("sft"))
    assert [line["step"] for line in map(json.loads, (out / "metrics.jsonl").read_text().splitlines())] == [1, 2]


def test_a_cut_off_checkpoint_is_named_with_the_way_on(train, unbroken, contents, tmp_path):
    out = train("sft", tmp_path / "out", keep=2).out
    (out / "config.json").unlink()
    os.truncate(last := out / "checkpoints/step-00000002.safetensors", 9000)
    with pytest.raises(UserError, match=r"step-00000002.* cut off .* Delete it"):
        train("sft", out, resume=True)
    last.unlink()
    assert contents(train("sft", out, resume=True).out) == contents(unbroken("sft"))


def test_an_export_on_a_full_disk_keeps_the_earlier_file(tiny, contents, tmp_path):
    tutelage.export(tiny(), gguf=tmp_path / "a.gguf", quant="none")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"a\.gguf.* the disk has room"), room_for(100_000):
        tutelage.export(tiny(), gguf=tmp_path / "a.gguf", quant="none", overwrite=True)
    assert contents(tmp_path) == before


def test_all_that_a_run_writes_may_be_read_as_any_new_file_may(unbroken, tmp_path):
    (tmp_path / "new").touch()
    written = [path for path in unbroken("sft").rglob("[!.]*") if path.is_file()]
    assert {path.stat().st_mode for path in written} == {(tmp_path / "new").stat().st_mode}
