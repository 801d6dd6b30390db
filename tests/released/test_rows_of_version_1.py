"""A version 1 run kept its rows in the model's folder."""

import json
import shutil
from pathlib import Path

import pytest

import tutelage
from tutelage.evals.report import EvalReport
from tutelage.formats.version_1 import move_rows_out


@pytest.fixture
def project(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("v1.zip"), tmp_path)
    return tmp_path


def names(folder, holding=b""):
    files = (path for path in folder.rglob("*") if path.is_file() and holding in path.read_bytes())
    return {path.relative_to(folder).as_posix() for path in files}


def test_a_stored_verdict_keeps_every_key_and_its_text(project):
    desk, improved = (json.loads((project / name / "run.json").read_text())["verdict"] for name in ("desk", "desk-2"))
    assert all(EvalReport.from_json(stored).as_json().items() >= stored.items() for stored in (desk, improved))
    assert str(EvalReport.from_json(desk)) == json.loads((project / "expected/results.json").read_text())["verdict"]


@pytest.mark.parametrize(("name", "text"), [("desk", b"Bike"), ("desk-2", b"Bell"), ("stopped/grpo", b"Bike")])
def test_its_rows_move_to_the_private_folder(project, name, text):
    quoting, all_files = names(project / name, text), names(project / name)
    move_rows_out(project / name)
    assert (names(project / name, text), names(project / name)) == (set(), all_files)
    assert len(names(project / f"{name}.private", text)) == len(quoting) > 0


@pytest.mark.parametrize(("name", "cache"), [("distill", "teacher"), ("pretrain", "corpus")])
def test_overwriting_it_deletes_its_cache_and_none_of_the_users_files(project, name, cache):
    out = project / "stopped" / name
    (out / cache / "mine.txt").write_text("mine")
    tutelage.sft(project / "answers.jsonl", model=project / "base", out=out, overwrite=True, steps=3, eval_rows=0)
    assert (names(out / cache), names(out / "checkpoints")) == ({"mine.txt"}, {"step-00000003.safetensors"})
