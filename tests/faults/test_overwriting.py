"""--overwrite keeps the old model until the new one is whole, and deletes only what a run wrote."""

import json
import shutil
import sys

import pytest

import tutelage
from tutelage.errors import UserError
from tutelage.formats.files import STAGING

USERS_FILES = [
    "notes.txt",
    ".draft.partial",
    "model-best-of-may.safetensors",
    "adapter/README.md",
    "corpus/book.txt",
    "corpus/train-extra.npy",
    "teacher/lesson.jsonl",
    "checkpoints/step-best.safetensors",
    "tensorboard/events.out.tfevents.1.laptop.2.0",
]


def without_staging(files):
    return {name: data for name, data in files.items() if not name.startswith(STAGING)}


def test_a_failed_overwrite_keeps_the_old_run_and_resumes(train, stage, finished, contents, during_step, tmp_path):
    for name in USERS_FILES:
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_text("mine")
    before = contents(finished, but=())
    during_step(2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(stage, finished, overwrite=True, seed=1)
    assert without_staging(contents(finished, but=())) == before
    train(stage, finished, resume=True)  # the old run is still finished
    assert without_staging(contents(finished, but=())) == before

    train(stage, finished, resume=True, seed=1)
    expected = contents(train(stage, tmp_path / "unbroken", seed=1).out) | dict.fromkeys(USERS_FILES, b"mine")
    assert contents(finished) == expected
    assert expected["model.safetensors"] != before["model.safetensors"]


def test_a_missing_tensorboard_is_refused_before_anything_changes(train, unbroken, contents, monkeypatch, tmp_path):
    out = shutil.copytree(unbroken("sft"), tmp_path / "out")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UserError, match="pip install tensorboard"):
        train("sft", out, overwrite=True, tensorboard=True)
    assert contents(out, but=()) == contents(unbroken("sft"), but=())


def test_the_old_runs_files_go_and_a_users_file_is_never_replaced(train, contents, tmp_path):
    out = train("sft", tmp_path / "out", tensorboard=True, steps=3).out
    train("sft", out, overwrite=True, full=True)
    assert contents(out) == contents(train("sft", tmp_path / "full", full=True).out)
    assert not (out / "adapter").exists()
    (out / "adapter").mkdir()
    (out / "adapter/adapter_config.json").write_text("mine")
    with pytest.raises(UserError, match=r"adapter_config\.json is not the earlier run's"):
        train("sft", out, overwrite=True)


def test_quantize_keeps_the_old_model_until_it_has_saved_the_new(tiny, unbroken, contents, monkeypatch, tmp_path):
    out = shutil.copytree(unbroken("sft"), tmp_path / "out")
    monkeypatch.setattr("tutelage.workflows.quantize_texts.CHECK_TOKENS", 16)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tutelage.workflows.quantize.save_quantized", lambda *_: 1 / 0)
        tutelage.quantize(tiny(), out=out, overwrite=True)
    assert without_staging(contents(out, but=())) == contents(unbroken("sft"), but=())
    tutelage.quantize(tiny(), out=out, overwrite=True)
    tutelage.quantize(tiny(), out=tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_recipe_goes_on_with_an_interrupted_overwrite(tiny, colours, during_step, capsys, tmp_path):
    def run(steps, **options):
        settings = f"model = '{tiny()}'\ndata = '{colours}'\nsteps = {steps}\nsave_every = 1\neval_rows = 0"
        (recipe := tmp_path / "recipe.toml").write_text(f"{settings}\n[sft]\n")
        tutelage.run(recipe, out=tmp_path, **options)

    def steps():
        return json.loads((tmp_path / "sft/run.json").read_text())["options"]["steps"]

    run(1)
    during_step(2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(2, overwrite=True)
    assert steps() == 1
    run(2, overwrite=True)
    assert steps() == 2
    assert "Resuming after step 1." in capsys.readouterr().err
