"""`tutelage push`, with the real client and a stand-in Hub."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from tiny import chat, write_rows

import tutelage
from tutelage.cli import main
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.workspace import Workspace

MODEL = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
MODEL |= {"draft_ngrams.json"}


@pytest.fixture
def tuned(hub, tiny, tmp_path):
    """A run on a model of the Hub."""
    hub.push({path.name: path.read_bytes() for path in tiny().iterdir()}, repo="acme/base")
    rows = [{"prompt": f"Zebra {number}?", "completion": f"Quagga {number} is at home."} for number in range(20)]
    data = write_rows(tmp_path / "customers.jsonl", rows)
    return tutelage.sft(
        data, model="acme/base", out=tmp_path / "desk", steps=2, eval_rows=4, replay=0, save_every=1
    ).out


def uploaded(hub, repo="acme/desk"):
    return {name: data for name, data in hub.repos[repo]["main"][1].items() if name != ".gitattributes"}


def test_a_run_is_uploaded_privately_with_a_card_and_nothing_that_is_private(hub, tuned, tmp_path, capsys):
    Entries(Workspace(tuned)).save(Entry("desk", chat("Zebra?"), None, None, correction="Quagga"))
    shutil.copy(tmp_path / "customers.jsonl", tuned)
    shutil.copytree(tmp_path / "desk.private", tuned, dirs_exist_ok=True)  # where version 1 kept these files
    assert list(tuned.glob("checkpoints/*"))
    assert "Quagga" in (tuned / "report.html").read_text("utf-8")
    main(["push", str(tuned), "acme/desk"])
    assert f"{hub.url}/acme/desk" in capsys.readouterr().out

    files = uploaded(hub)
    assert (files.keys(), hub.private) == (MODEL | {"model.safetensors", "README.md"}, {"acme/desk"})
    secrets = "Zebra", "Quagga", "customers", str(tmp_path)
    assert [secret for secret in secrets if secret.encode() in b"".join(files.values())] == []
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.tags) == ("acme/base", ["tutelage", "sft"])
    assert f"{json.loads((tuned / 'run.json').read_text())['verdict']['loss']['model']['value']:.3f}" in card.text
    answers = [tutelage.load(model, quant="none").chat("Hi", max_tokens=8) for model in ("acme/desk", tuned)]
    assert answers[0] == answers[1]


def test_an_adapter_and_a_quantized_model_name_their_base_and_replace_each_other_whole(hub, tuned, tmp_path):
    tutelage.push(tuned / "adapter", "acme/desk")
    card = ModelCard(uploaded(hub)["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("acme/base", "peft")
    assert tutelage.load("acme/desk", quant="none").source.base.name == "acme/base"

    hub.push(uploaded(hub) | {"notes.txt": b"Mine"}, repo="acme/desk")
    tutelage.quantize(tuned, out=tmp_path / "int8")
    tutelage.push(tmp_path / "int8", "acme/desk", overwrite=True)
    assert uploaded(hub).keys() == MODEL | {"model.quantized.safetensors", "README.md", "notes.txt"}
    card = ModelCard(uploaded(hub)["README.md"].decode())
    assert (card.data.base_model, card.data.tags) == ("acme/base", ["tutelage", "sft", "quantize"])
    assert str(tmp_path) not in card.content


def test_a_folder_of_version_1_keeps_its_sampling_and_its_rows(hub, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/v1.zip", tmp_path)
    samples = json.loads((tmp_path / "desk/run.json").read_text("utf-8"))["verdict"]["samples"]
    tutelage.push(tmp_path / "desk", "acme/desk")
    card = uploaded(hub)["README.md"].decode()
    assert ("## Evaluation" in card, "/srv/project" in card, samples[0]["prompt"] in card) == (True, False, False)
    assert tutelage.load("acme/desk", quant="none").sampling().temperature == 0


def test_a_folders_own_card_is_used_and_public_is_asked_for(hub, tiny, tmp_path):
    (shutil.copytree(tiny(), tmp_path / "model") / "README.md").write_text("# Mine")
    tutelage.push(tmp_path / "model", "acme/desk", public=True)
    assert (uploaded(hub)["README.md"], hub.private) == (b"# Mine", set())
    for options, cure in ({"overwrite": True}, "--public"), ({"public": True}, "--overwrite"):
        with pytest.raises(tutelage.UserError, match=cure):
            tutelage.push(tiny(), "acme/desk", **options)
    assert uploaded(hub)["README.md"] == b"# Mine"


def test_each_mistake_is_named_and_creates_nothing(hub, tiny, colours, tmp_path, monkeypatch):
    local = tutelage.sft(colours, model=tiny(), out=tmp_path / "local", steps=1, eval_rows=0).out
    (shutil.copytree(tiny(), tmp_path / "cut") / "model.safetensors").write_bytes(b"cut off")
    for folder, repo, words in [
        ("acme/base", "acme/desk", "not a folder"),
        (local / "adapter", "acme/desk", "only on this machine"),
        (tmp_path / "cut", "acme/desk", "damaged"),
        (local, "acme/my desk", "not a valid name"),
        (local, "others/desk", "HF_TOKEN"),
    ]:
        with pytest.raises(tutelage.UserError, match=words):
            tutelage.push(folder, repo)
    hub.down = True
    with pytest.raises(tutelage.UserError, match="Could not upload"):
        tutelage.push(local, "acme/desk")
    assert hub.repos == {}
