import shutil

import pytest
import torch
from tiny import edit_json, our_logits, ours, random_tokens, theirs

import tutelage
from tutelage.cli import main
from tutelage.engine.engine import Engine
from tutelage.engine.loading import load_for_serving
from tutelage.formats.hub import locate
from tutelage.models.linear import DenseLinear, named_linears
from tutelage.models.quant.gptq import round_to_int4
from tutelage.models.quant.rounding import quantize_linear
from tutelage.packing import dequantize

FEW = {"calibration_tokens": 2048}


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr("tutelage.workflows.quantize_texts.CHECK_TOKENS", 512)


def test_rounding_in_turn_keeps_products_far_better_than_rounding_alone():
    torch.manual_seed(0)
    weight, x = (
        torch.randn(40, 100),
        torch.randn(2000, 100) @ (torch.randn(100, 100) * torch.logspace(0, -2, 100)[:, None]),
    )
    errors = [
        (x @ (weight - q).T).norm()
        for q in (dequantize(round_to_int4(weight, x.T @ x)), quantize_linear(DenseLinear(weight), 4).dense())
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek"])
def test_calibration_beats_plain_rounding_and_its_figure_is_the_true_one(tiny, tmp_path, family):
    result = tutelage.quantize(tiny(family), quant="int4", out=tmp_path, **FEW)
    tokens = random_tokens(250)
    truth = our_logits(ours(tiny(family)), tokens).log_softmax(-1)

    def divergence(engine):
        guess = torch.stack([torch.tensor(logits) for logits in engine.logits(tokens)]).log_softmax(-1)
        return (truth.exp() * (truth - guess)).sum(-1).mean().item()

    calibrated = divergence(tutelage.load(tmp_path).engine)
    rounded_alone = divergence(Engine(load_for_serving(locate(tiny(family)), "int4")))
    most = 0.9 if family == "deepseek" else 0.8  # a token that changes experts makes its figure vary by processor
    assert calibrated < most * rounded_alone
    assert divergence(tutelage.load(tiny(family), quant="int4").engine) < most * rounded_alone
    assert result.kl.value == pytest.approx(calibrated, rel=0.3)
    assert result.bytes == (tmp_path / "model.quantized.safetensors").stat().st_size


def test_a_model_is_calibrated_for_serving_once_and_again_when_its_weights_change(tiny, tmp_path, capsys):
    def answer_and_whether_calibrated():
        answer = tutelage.load(folder, quant="int4").chat("Hi", temperature=0, max_tokens=20)
        return answer, "Calibrating" in capsys.readouterr().err

    folder = shutil.copytree(tiny(), tmp_path / "model")
    first, calibrated = answer_and_whether_calibrated()
    assert calibrated
    assert answer_and_whether_calibrated() == (first, False)
    shutil.copytree(tiny("qwen3"), folder, dirs_exist_ok=True)
    other, calibrated = answer_and_whether_calibrated()
    assert calibrated
    assert other != first


def test_calibrating_for_serving_needs_no_cache(tiny, tmp_path, monkeypatch):
    cached = tutelage.load(tiny(), quant="int4").chat("Hi", temperature=0, max_tokens=20)
    (tmp_path / "file").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file/cache"))
    assert tutelage.load(tiny(), quant="int4").chat("Hi", temperature=0, max_tokens=20) == cached


def test_an_int8_folder_is_the_served_model_mapped_from_its_file(tiny, tmp_path, capsys):
    main(["quantize", str(tiny()), "--quant", "int8", "--out", str(tmp_path)])
    said = capsys.readouterr().out
    assert all(words in said for words in ("MB in int8", "KL from the original: 0.00", "Same top token"))
    saved = tutelage.load(tmp_path)
    assert saved.chat("Hi", seed=0, max_tokens=40) == tutelage.load(tiny()).chat("Hi", seed=0, max_tokens=40)
    places = sorted((matrix.values.data_ptr(), matrix.values.nbytes) for _, matrix in named_linears(saved.engine.model))
    assert places[0][0] % 64 == 0
    assert places[-1][0] - places[0][0] == sum(size for _, size in places[:-1])  # end to end, as in the file
    with pytest.raises(OSError, match="safetensors"):
        theirs(tmp_path)


def test_a_quantized_folder_is_calibrated_on_the_users_text_tuned_and_never_rounded_again(tiny, colours, tmp_path):
    small = tmp_path / "small"
    assert tutelage.quantize(tiny(), quant="int4", out=small, calibration=colours, **FEW).on_users_text
    assert tutelage.sft(colours, model=small, out=tmp_path / "tuned", steps=8).verdict.loss.change.high < 0
    assert theirs(tmp_path / "tuned")
    for again in lambda: tutelage.load(small, quant="int8"), lambda: tutelage.quantize(small, out=tmp_path / "again"):
        with pytest.raises(tutelage.UserError, match="made from"):
            again()
    with pytest.raises(tutelage.UserError, match="--overwrite"):
        tutelage.quantize(tiny(), out=small)

    newer = {"quantization_config": {"quant_method": "tutelage", "format_version": 2}}
    for change, words in ({"intermediate_size": 300}, "do not fit"), (newer, "newer"):
        edit_json(shutil.copytree(small, tmp_path / words) / "config.json", **change)
        with pytest.raises(tutelage.UserError, match=words):
            tutelage.load(tmp_path / words)
