import gzip
import json
import math
import os
import random
import signal
import tracemalloc
from importlib.resources import files

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import our_logits, ours, their_logits, theirs, write_rows
from transformers import AutoTokenizer

import tutelage
from tutelage.console import Terminal
from tutelage.data.corpus import Corpus
from tutelage.formats.files import read_log
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.formats.private import STEP_SAMPLES, private_folder
from tutelage.options import ReadOptions
from tutelage.train.muon import Muon
from tutelage.train.run import read_metrics
from tutelage.train.shards import PackedRows, Shards, _permute

SMALL = {"depth": 2, "max_length": 64, "vocab_size": 400, "precision": "fp32"}
CHINESE = "猫坐在垫子上，看着窗外的雨。\n我们明天去骑自行车。\n" * 40


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "desk.txt"
    path.write_text((files("tutelage") / "bundled/support_desk.csv").read_text("utf-8") + CHINESE, "utf-8")
    return path


def documents(*paths, **options):
    return "".join(piece.text + "¶" * piece.last for piece in Corpus(paths, ReadOptions(**options), Terminal())).split(
        "¶"
    )[:-1]


@pytest.mark.parametrize("preset", ["classic", "gpt2", "llama", "deepseek"])
def test_each_preset_learns_and_loads_in_transformers(text, tmp_path, preset):
    verdict = tutelage.pretrain(text, out=tmp_path, preset=preset, steps=50, **SMALL).verdict
    assert verdict.loss.model.high < math.log(400) - 1.5
    last = read_metrics(tmp_path)[-1]
    assert last["eval_bits_per_byte"] == pytest.approx(verdict.bits_per_byte.model.value, abs=1e-3)
    assert read_log(private_folder(tmp_path) / STEP_SAMPLES)[-1]["sample"]

    tokens = load_encoder(locate(tmp_path)).tokenizer.ids("Where's my bike?  猫🙂 1234\n")
    assert AutoTokenizer.from_pretrained(tmp_path).encode("Where's my bike?  猫🙂 1234\n") == tokens
    model = ours(tmp_path)
    torch.testing.assert_close(our_logits(model, tokens), their_logits(theirs(tmp_path), tokens), atol=1e-4, rtol=0)
    if preset == "classic":
        assert model.learned.weight[37, 0].item() == pytest.approx(0.08 * math.sin(37))
    assert {bool(router.bias.any()) for router in model.routers} == ({True} if preset == "deepseek" else set())


def test_a_new_model_feeds_the_other_stages(text, colours, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        f"steps = 20\n[pretrain]\ndata = {json.dumps(str(text.parent))}\n"
        "depth = 2\noptimizer = 'adamw'\nmax_length = 64\n"
        f"[more]\nstage = 'pretrain'\ndata = {json.dumps(str(text))}\nfull = true\nlr = 1e-3\n"
        f"[sft]\ndata = {json.dumps(str(colours))}\nfull = true\nlr = 3e-3\nsteps = 60\n"
    )
    results = tutelage.run(tmp_path / "recipe.toml", out=tmp_path / "runs")
    assert results["more"].verdict.outcome == "better" and results["sft"].verdict.loss.change.high < 0
    tutelage.quantize(results["sft"].out, out=tmp_path / "small")
    assert tutelage.load(tmp_path / "small").chat("Order 3: paint it red", temperature=0) in (
        "red",
        "green",
        "blue",
        "black",
    )


def test_a_resumed_run_tokenizes_nothing_and_ends_as_an_unbroken_one(text, tmp_path, during_step, monkeypatch):
    settings = SMALL | {"preset": "deepseek", "steps": 8, "dropout": 0.1}
    tutelage.pretrain(text, out=tmp_path / "whole", **settings)
    during_step(3, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tutelage.pretrain(text, out=tmp_path / "broken", **settings)
    monkeypatch.delattr(Corpus, "__iter__")
    tutelage.pretrain(text, out=tmp_path / "broken", resume=True, **settings)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize("head", [1500, 1501, 1502, 2**22])
def test_files_as_people_save_them_give_the_same_text(tmp_path, monkeypatch, capsys, head):
    monkeypatch.setattr("tutelage.data.corpus.BLOCK", 50)
    monkeypatch.setattr("tutelage.data.corpus.HEAD", head)  # so that it ends inside a character
    (folder := tmp_path / "corpus/inner").mkdir(parents=True)
    for encoding in "utf-8", "utf-8-sig", "utf-16", "gbk":
        (folder / f"{encoding}.txt").write_bytes(CHINESE.replace("\n", "\r\n").encode(encoding))
    (folder / "packed.md.gz").write_bytes(gzip.compress(CHINESE.encode()))
    write_rows(folder / "rows.jsonl", [{"text": CHINESE, "url": "x"}])
    (folder / "picture.png").write_bytes(b"\x89PNG\0")
    (folder / "empty.txt").touch()
    (folder / ".hidden.txt").write_text("no")
    assert documents(tmp_path / "corpus") == [CHINESE] * 6
    assert "1 file not read (.png)" in capsys.readouterr().err


def test_a_large_jsonl_file_is_streamed_and_its_bad_lines_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tutelage.data.corpus.BLOCK", 50)
    monkeypatch.setattr("tutelage.data.corpus.HEAD", 100)
    lines = [json.dumps({"body": f"Row {n}" + "猫" * (n > 20)}, ensure_ascii=False) for n in range(30)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join([*lines[:25], "{broken", *lines[25:]]), "utf-8")
    assert documents(path, columns="text=body") == [json.loads(line)["body"] for line in lines]
    assert "rows.jsonl:26" in capsys.readouterr().err


def test_rows_predict_each_token_once_and_none_is_both_held_out_and_trained(tiny, text, tmp_path, monkeypatch):
    monkeypatch.setattr("tutelage.train.shards.SHARD_TOKENS", 1000)
    encoder = load_encoder(locate(tiny()))
    shards = Shards(tmp_path, "train", Corpus([text], ReadOptions()), encoder)
    tokens = encoder.document(text.read_text("utf-8"))
    assert (shards.read(0, shards.tokens), len(list(tmp_path.glob("*.npy"))) > 5) == (tokens, True)
    rows = PackedRows(shards, 64, seed=0)
    held = rows.hold_out(20)
    first, second = (rows.take(epoch, range(rows.count)) for epoch in (0, 1))
    assert first != second
    for taken in first, second:
        assert sorted(row.tokens for row in held + taken) == sorted(
            tokens[at : at + 64] for at in range(0, len(tokens) - 1, 63)
        )


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_order_is_a_permutation(count, seed):
    assert sorted(_permute(place, count, seed) for place in range(count)) == list(range(count))


def test_memory_does_not_grow_with_the_corpus(tiny, tmp_path, monkeypatch):
    for name, size in ("data.corpus.HEAD", 2**12), ("data.corpus.BLOCK", 2**12), ("train.shards.SHARD_TOKENS", 2**12):
        monkeypatch.setattr(f"tutelage.{name}", size)
    monkeypatch.setattr("tutelage.train.shards._BATCH_CHARACTERS", 2**13)
    encoder, peaks = load_encoder(locate(tiny())), []
    for lines in 100, 2_000, 20_000:  # the first loads what is loaded once
        (path := tmp_path / f"{lines}.txt").write_text(
            "".join(f"Line {random.Random(n).random()}\n" for n in range(lines))
        )
        tracemalloc.start()
        Shards(tmp_path, str(lines), Corpus([path], ReadOptions()), encoder)
        kept, peak = tracemalloc.get_traced_memory()  # Python may enlarge its table of interned names meanwhile
        peaks.append(peak - kept)
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_muon_and_adamw_step_as_torchs_do():
    torch.manual_seed(0)
    weights = {
        name: torch.randn(shape) for name, shape in {"layers.0.a": (48, 16), "embedding": (9, 4), "norm": (4,)}.items()
    }
    copies = [weight.clone() for weight in weights.values()]
    start, optimizer = copies[0].clone(), Muon(weights, 0.1, 0.95, torch.float32)
    oracles = [
        torch.optim.Muon(copies[:1], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": copies[1:2]}, {"params": copies[2:], "weight_decay": 0}], 0.01, (0.9, 0.95), weight_decay=0.1
        ),
    ]
    for _ in range(3):
        for weight, copy in zip(weights.values(), copies, strict=True):
            weight.grad = torch.randn_like(weight)
            copy.grad = weight.grad.clone()
        optimizer.step(0.01)
        for oracle in oracles:
            oracle.step()
    assert (weights["layers.0.a"] - copies[0]).norm() < 0.03 * (copies[0] - start).norm()  # torch's iterates in bf16
    torch.testing.assert_close(list(weights.values())[1:], copies[1:])
