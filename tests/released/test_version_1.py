"""What users stored with a released version opens whole. make_v1.py says what the archive holds."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from serving import running

import tutelage
from tutelage.feedback.entries import Entries
from tutelage.feedback.workspace import Workspace
from tutelage.formats.hf_model import raw_config
from tutelage.formats.hub import locate
from tutelage.train.shards import Shards
from tutelage.train.teacher import Teacher

RUNS = "sft", "sft-full", "reward", "dpo", "kto", "ppo", "grpo", "distill", "pretrain", "improve"
FIRST, SECOND = (f"checkpoints/step-{step:08}.safetensors" for step in (1, 2))


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks the project into the working directory, as if it had been made there."""
    shutil.unpack_archive(Path(__file__).with_name("v1.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)
    moved = "/srv/project", tmp_path.as_posix()
    for path in [*tmp_path.rglob("run.json"), *tmp_path.rglob("adapter_config.json")]:
        path.write_text(path.read_text("utf-8").replace(*moved), "utf-8")
    with closing(sqlite3.connect("workspaces/desk/feedback.db")) as database, database:
        database.execute("UPDATE switches SET old = replace(old, ?, ?), new = replace(new, ?, ?)", moved * 2)
    return json.loads(Path("expected/results.json").read_text("utf-8"))


def resume(expected, name):
    stage, data, options = expected["runs"][name]
    return getattr(tutelage, stage)(data, out=f"stopped/{name}", resume=True, **options)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_takes_the_step_that_the_released_version_took(expected, name, capsys):
    resume(expected, name)
    assert "Resuming after step 1." in capsys.readouterr().err
    ours, theirs = load_file(f"stopped/{name}/{SECOND}"), load_file(f"expected/{name}.safetensors")
    torch.testing.assert_close({key: ours[key] for key in theirs}, theirs, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("key", ["weights/layers.0.renamed.q.a", "adam_renamed/layers.0.mixer.q.a", "counters/renamed"])
def test_a_tensor_with_an_unknown_name_stops_the_resume(expected, key):
    path = f"stopped/sft/{FIRST}"
    save_file(load_file(path) | {key: torch.zeros(())}, path + ".new", {"format_version": "1"})
    Path(path + ".new").replace(path)
    with pytest.raises(tutelage.UserError, match=f"the checkpoint holds {key}"):
        resume(expected, "sft")


@pytest.mark.parametrize(
    ("name", "kind"), [("sft", "weights/"), ("sft", "adam_mean/"), ("ppo", "critic/weights/"), ("grpo", "best/")]
)
def test_a_checkpoint_that_lacks_a_tensor_stops_the_resume(expected, name, kind):
    tensors = load_file(path := f"stopped/{name}/{FIRST}")
    del tensors[key := max(key for key in tensors if key.startswith(kind))]
    save_file(tensors, path + ".new", {"format_version": "1"})
    Path(path + ".new").replace(path)
    with pytest.raises(tutelage.UserError, match=f"the checkpoint lacks {key}"):
        resume(expected, name)


def test_corpus_shards_are_read_and_not_made_again(expected, monkeypatch):
    monkeypatch.delattr(Shards, "_write")
    assert resume(expected, "pretrain").out.joinpath("model.safetensors").is_file()


def test_a_teachers_cache_is_read_and_not_made_again(expected, monkeypatch, capsys):
    hidden = Teacher.hidden
    monkeypatch.setattr(Teacher, "hidden", lambda self, batch: pytest.fail() if self._model else hidden(self, batch))
    resume(expected, "distill")
    assert "Resuming after 8 of 8 answers." in capsys.readouterr().err


def test_a_finished_run_gives_its_verdict_again(expected):
    verdict = tutelage.sft("answers.jsonl", out="desk", resume=True, **expected["desk"]).verdict
    assert str(verdict).splitlines()[0] == expected["verdict"].splitlines()[0]


@pytest.mark.parametrize("name", ["desk", "desk-2", "int8", "int4"])
def test_a_model_folder_gives_the_same_answer(expected, name):
    answer = tutelage.load(name, quant="none").chat("Bike 9?", temperature=0, max_tokens=12)
    assert answer == expected["answers"][name]


@pytest.mark.parametrize("name", ["desk", "desk/adapter", "desk-2", "int8", "int4"])
def test_a_tuned_folder_is_greedy_by_default(expected, name):
    assert tutelage.load(name, quant="none").sampling().temperature == 0


def test_a_reward_adapter_has_the_shift_of_its_merged_model(expected):
    out = resume(expected, "reward").out
    run = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(run | {"format_version": 1}))
    weights = out / "adapter/adapter_model.safetensors"
    save_file(load_file(weights), out / "bare")  # version 1 wrote no metadata
    (out / "bare").replace(weights)
    assert raw_config(locate(out / "adapter"))["reward_shift"] == raw_config(locate(out))["reward_shift"] != 0


def test_every_rating_is_still_there(expected):
    entries = [entry.as_json() for entry in Entries(Workspace("workspaces/desk")).required()]
    assert [{key: entry[key] for key in expected["entries"][0]} for entry in entries] == expected["entries"]


def test_a_promotion_still_stands_and_can_be_rolled_back(expected):
    def answer():
        with running("desk", quant="none") as server:
            asked = {"model": "desk", "messages": [{"role": "user", "content": "Bike 9?"}]}
            return server.client.chat.completions.create(**asked, temperature=0, max_tokens=12).choices[0].message

    assert answer().content == expected["answers"]["desk-2"] != expected["answers"]["desk"]
    tutelage.rollback(workspace="workspaces/desk")
    assert answer().content == expected["answers"]["desk"]
