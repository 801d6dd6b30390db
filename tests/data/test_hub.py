"""Data sets by name, through the real client and a stand-in for the Hub on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants
from stand_in_hub import parquet

import tutelage
from tutelage.cli import main
from tutelage.console import Terminal
from tutelage.data.corpus import Corpus
from tutelage.data.hub import CONVERSION
from tutelage.data.reader import read
from tutelage.errors import UserError
from tutelage.options import ReadOptions
from tutelage.workflows.replay import replay_rows

QUICK = {"steps": 1, "eval_rows": 0, "precision": "fp32"}


def orders(numbers):
    return parquet(*({"prompt": f"Order {number}", "completion": "red"} for number in numbers))


def texts(name):
    return [row.text for row in read([name], reporter=Terminal()).rows]


@pytest.mark.parametrize(
    ("name", "wanted", "others"),
    [
        ("", "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        (":test_sft", "data/test_sft-00000-of-00001-ab.parquet", "data/train_sft-00000-of-00001-cd.parquet"),
        ("", "data/test-00000-of-00001.parquet", ""),
        (":validation", "en/dev/0.parquet val_2/test.parquet", "en/train/dev.parquet devices/0.parquet"),
        (":test", "my-test.parquet", "train.parquet contest.parquet"),
        ("", "part-2.parquet part-10.parquet", ".trash/part-1.parquet notes.json dataset_infos.json"),
        ("", "train.parquet", "train.jsonl"),
    ],
)
def test_the_usual_file_names_make_the_splits(hub, name, wanted, others):
    hub.push([*others.split(), *reversed(wanted.split())])
    assert texts(f"hf://acme/set{name}") == hub.sent == wanted.split()


def test_the_card_lays_out_subsets_and_splits(hub):
    splits = [{"split": "train", "path": ["z.parquet", "./en/*"]}, {"split": "hard", "path": "**/x-?.parquet"}]
    configs = [
        {"config_name": "fr", "data_dir": "fr"},
        {"config_name": "en", "data_files": splits, "default": True},
        {"config_name": 2024, "data_dir": "en", "data_files": "deep/**"},
    ]
    hub.push(["en/a.parquet", "en/deep/x-1.parquet", "fr/test.parquet", "fr/train.parquet", "z.parquet"], configs)
    assert texts("hf://acme/set") == ["z.parquet", "en/a.parquet"]
    assert texts("hf://acme/set:hard") == texts("hf://acme/set/2024") == ["en/deep/x-1.parquet"]
    assert texts(Path("hf://acme/set/fr:test")) == texts("hf://datasets/acme/set/fr:test") == ["fr/test.parquet"]


def test_another_format_is_read_from_the_conversion(hub, capsys):
    configs = [{"config_name": "a", "data_files": "a.csv"}, {"config_name": "b", "data_files": "b.csv", "default": 1}]
    hub.push({"a.csv": b"text\na", "b.csv": b"text\nb"}, configs)
    with pytest.raises(UserError, match="the Hub has not converted it"):
        texts("hf://acme/set")
    parts = ["b/partial-train-part0/0000.parquet", "b/partial-train-part1/0000.parquet"]
    commit = hub.push(["a/train/0000.parquet", "b/test/0000.parquet", *parts], branch=CONVERSION)
    assert texts("hf://acme/set/a") == ["a/train/0000.parquet"]
    assert "first part" not in capsys.readouterr().err
    [pinned] = read(["hf://acme/set"], reporter=Terminal()).hashes
    assert pinned == f"hf://acme/set@{commit}/b:train"
    assert "only its first part" in capsys.readouterr().err
    hub.down = True
    assert texts(pinned) == texts("hf://acme/set") == parts


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/set", r"no default subset. Name one, as in hf://acme/set/en\nThe subsets are: en, fr"),
        ("acme/set/de:test", r"no subset de. Name one, as in hf://acme/set/en:test\n"),
        ("acme/set/en", r"no default split. .* hf://acme/set/en:validation\nThe splits are: validation, test"),
        ("acme/set/en:train", "hf://acme/set/en has no split train"),
        ("acme/set@v2/en", "has no revision v2"),
        ("acme/set/fr", r"(?s)train.parquet: cannot be read as Parquet"),
        ("acme/other", "hf://acme/other is not a data set on Hugging Face"),
        ("../set", "is not a data set"),
        ("imdb", "hf://imdb does not name a data set"),
        ("acme/set:train[5:]", "does not name a data set"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, message):
    files = {"en/dev.parquet": orders([1]), "en/test.parquet": orders([2]), "fr/train.parquet": b"cut off"}
    hub.push(files, [{"config_name": subset, "data_dir": subset} for subset in ("en", "fr")])
    with pytest.raises(UserError, match=message) as error:
        read([f"hf://{name}"])
    assert str(error.value).count("\n") <= 1


def test_a_gated_set_needs_its_token_and_then_works_offline(hub, monkeypatch):
    hub.push(["train.parquet", "test.parquet"])
    hub.down = hub.gated = True
    with pytest.raises(UserError, match="hf://acme/set is not cached, and could not be downloaded"):
        texts("hf://acme/set")
    hub.down = False
    with pytest.raises(UserError, match="hf://acme/set is gated"):
        texts("hf://acme/set")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    assert texts("hf://acme/set") == ["train.parquet"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert texts("hf://acme/set") == ["train.parquet"]
    with pytest.raises(UserError, match="is not cached"):
        texts("hf://acme/set:test")


def test_only_the_files_of_the_first_rows_are_downloaded(hub):
    hub.push({f"{number}.parquet": orders(range(3 * number, 3 * number + 3)) for number in range(3)})
    hub.scale = 10**15
    with pytest.raises(UserError, match=r"does not fit in memory. .* 'hf://acme/set:train\[:10000\]'"):
        read(["hf://acme/set"])
    with pytest.raises(UserError, match="the disk of HF_HOME has less"):
        Corpus(["hf://acme/set"], ReadOptions())
    four, five = read(["hf://acme/set[:4]"]), read(["hf://acme/set:train[:5]"])
    assert [row.record["prompt"] for row in four.rows] == [f"Order {number}" for number in range(4)]
    assert four.rows[-1].place == "hf://acme/set:train[:4]:row 4"
    assert hub.sent == ["0.parquet", "1.parquet"]
    assert set(four.hashes.values()) != set(five.hashes.values())


def test_class_labels_give_their_names(hub, load, said, refused):
    moods = {"_type": "ClassLabel", "names": ["sad", "glad"]}
    records = [{"text": "Oh", "label": 0}, {"text": "Yes", "label": 1}, {"text": "Hm", "label": -1}]
    hub.push({"train.parquet": parquet(*records, label=moods)})
    assert said(data := read(["hf://acme/set"])) == [("Oh", "sad"), ("Yes", "glad")]
    assert refused(data) == {"hf://acme/set:train:row 3": "label is empty"}
    several = parquet({"text": "Well", "labels": [1, 0]}, labels={"_type": "List", "feature": moods})
    assert said(load("a.parquet", several)) == [("Well", "glad, sad")]


@pytest.mark.parametrize("path", ["../../../../../outside.parquet", "{}/outside.parquet", "a\\..\\outside.parquet"])
def test_a_repository_cannot_name_a_file_outside_the_cache(hub, tmp_path, path):
    (mine := tmp_path / "outside.parquet").write_bytes(before := parquet({"text": "private"}))
    hub.push([path := path.format(tmp_path)], [{"config_name": "default", "data_files": [path, "**"]}])
    with pytest.raises(UserError):
        texts("hf://acme/set")
    assert (mine.read_bytes(), hub.sent) == (before, [])


def test_a_run_resumes_and_is_found_again_by_its_commit(hub, tiny, tmp_path):
    commit, out = hub.push({"train.parquet": orders(range(6))}), tmp_path / "out"
    options = QUICK | {"model": str(tiny()), "out": out, "resume": True}
    tutelage.sft("hf://acme/set", **options)
    hub.push({"train.parquet": orders(range(6)), "README.md": b"A new card."})
    tutelage.sft("hf://acme/set", **options)

    hub.push({"train.parquet": orders(range(9))})
    with pytest.raises(UserError, match=f"not that of before .{(pinned := f'hf://acme/set@{commit}/default:train')}"):
        tutelage.sft("hf://acme/set", **options)
    tutelage.sft(pinned, **options)
    assert [row.record["prompt"] for row in replay_rows(str(out))[0]] == [f"Order {number}" for number in range(6)]


def test_a_recipe_checks_its_names_first_and_does_not_take_them_for_paths(hub, tiny, tmp_path):
    commit = hub.push({"train.parquet": orders(range(6)), "test.parquet": orders([7, 8])})
    text = f"model = '{tiny()}'\nsteps = 1\n[sft]\ndata = 'hf://acme/set'\neval_data = 'hf://acme/set:test'\n"
    (recipe := tmp_path / "recipe.toml").write_text(text + "[dpo]\ndata = 'hf://acme/set:pairs'")
    with pytest.raises(UserError, match=r"\[dpo\]: hf://acme/set has no split pairs"):
        tutelage.run(recipe, out=tmp_path / "out")
    assert not hub.sent
    recipe.write_text(text + "precision = 'fp32'\neval_rows = 0")
    tutelage.run(recipe, out=tmp_path / "out")
    record = json.loads((tmp_path / "out/sft/run.json").read_text())
    assert [*record["data"], *record["eval_data"]] == [f"hf://acme/set@{commit}/default:{s}" for s in ("train", "test")]


def test_a_corpus_streams_its_shards_in_order(hub, tmp_path, capsys):
    stories = [f"Story {number}. " + "It rained. " * 20 for number in range(2500)]
    records = [{"text": text} for text in [*stories[:2000], "", *stories[2000:]]]
    commit = hub.push({"0.parquet": parquet(*records[:1500]), "1.parquet": parquet(*records[1500:])})
    corpus = Corpus(["hf://acme/set"], ReadOptions(), Terminal())
    assert [piece.text for piece in corpus] == stories
    assert "the first at hf://acme/set:train:row 2001" in capsys.readouterr().err
    assert corpus.size == pytest.approx(len("".join(stories)), rel=0.1)  # which decides the size of a new model
    assert Corpus(["hf://acme/set[:250]"], ReadOptions()).size == pytest.approx(corpus.size / 10, rel=0.1)

    flags = "--steps 1 --eval-rows 0 --depth 1 --max-length 32 --vocab-size 300 --precision fp32"
    main(["pretrain", "hf://acme/set[:50]", "--out", str(tmp_path / "out"), *flags.split()])
    assert list(json.loads((tmp_path / "out/run.json").read_text())["data"]) == [
        f"hf://acme/set@{commit}/default:train[:50]"
    ]


def test_a_corpus_holds_only_part_of_a_shard(hub):
    hub.push({"0.parquet": (shard := parquet(*({"text": os.urandom(250).hex()} for _ in range(20_000))))})
    before = pyarrow.total_allocated_bytes()
    held = max(pyarrow.total_allocated_bytes() for _ in Corpus(["hf://acme/set"], ReadOptions()))
    assert held - before < len(shard) / 2


def test_the_command_asks_the_mirror(hub, tmp_path):
    hub.push(["train.parquet", "test.parquet"])
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "tutelage", "inspect", "hf://acme/set:test", "--json"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert json.loads(result.stdout) == {"text": "test.parquet"}
    assert "hf://acme/set:test: Parquet in 1 file, 1 row" in result.stderr
