"""A folder's generation_config.json gives the sampling defaults, and a run writes those of its verdict."""

import json
import shutil

import pytest
import transformers
from tiny import chat, edit_json

import tutelage
from tutelage.data.rows import Row
from tutelage.engine.clients import LocalClient
from tutelage.formats.generation_config import load_sampling
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import Source, locate
from tutelage.methods import stages
from tutelage.options import GrpoOptions, PreferenceOptions, PretrainOptions, SftOptions

PUBLISHED = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 0.3}
GREEDY = {"temperature": 0}


@pytest.fixture
def base(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "base")
    edit_json(folder / "generation_config.json", do_sample=True, **PUBLISHED)
    return folder


def test_a_request_gets_the_folders_settings_for_those_it_leaves_out(base, serve, server):
    def answer(served, **fields):
        body = {"messages": chat("Hi"), "seed": 1, "max_tokens": 20} | fields
        return served.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    own, neutral = serve(base), {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert answer(own) == answer(own, temperature=None) == answer(server, **PUBLISHED) != answer(server)
    assert answer(own, **neutral) == answer(server)
    assert own.llm.chat("Hi", seed=1, max_tokens=20) == answer(own)
    response = own.client.responses.create(model="", input="Hi", max_output_tokens=1, top_p=0.5)
    assert (response.temperature, response.top_p) == (0.7, 0.5)

    [taught] = LocalClient(own.llm).answer([Row("a:1", chat("Hi"), None, None, {})], 20, 0, [0])
    assert taught.text == answer(server, temperature=0) != answer(own, temperature=0)


def test_a_folder_that_does_not_sample_is_greedy(base):
    edit_json(base / "generation_config.json", do_sample=False, top_k=None)
    assert load_sampling(locate(base)) == {"temperature": 0, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 0.3}


STAGES = [
    ("sft", SftOptions(out="out"), GREEDY),
    ("dpo", PreferenceOptions(out="out"), GREEDY),
    ("grpo", GrpoOptions(out="out", reward=["number"], temperature=0.6), {"temperature": 0.6, "top_k": 0}),
    ("pretrain", PretrainOptions(out="out"), {"temperature": 1, "top_k": 0}),
]


@pytest.mark.parametrize(("stage", "options", "expected"), STAGES)
def test_a_run_writes_its_verdicts_settings_and_they_are_inferred_for_an_older_run(
    base, tmp_path, stage, options, expected
):
    def saved(name, source, *tuned):
        save_encoder(tmp_path / name, load_encoder(source), source, *tuned)
        transformers.GenerationConfig.from_pretrained(tmp_path / name).validate(strict=True)
        return load_sampling(Source(name, tmp_path / name))

    assert saved("tuned", locate(base), stages.STAGES[stage].temperature(options)) == expected
    assert saved("copy of the base", locate(base)) == PUBLISHED

    quantized, run = shutil.copytree(base, tmp_path / "quantized"), {"made_by": "tutelage", "format_version": 1}
    run["models"] = {str(shutil.copytree(base, tmp_path / "published")): "hash"}
    (base / "run.json").write_text(json.dumps(run | {"stage": stage, "options": {"temperature": 0.6}}))
    (quantized / "run.json").write_text(json.dumps(run | {"stage": "quantize", "models": {str(base): "hash"}}))
    assert load_sampling(locate(base)) == load_sampling(locate(quantized)) == saved("copy", locate(base)) == expected
    for folder in quantized, base:
        edit_json(folder / "generation_config.json", temperature=0.2)
        assert load_sampling(locate(folder)) == PUBLISHED | {"temperature": 0.2}


def test_the_modelfile_has_the_folders_settings_and_turns_off_ollamas_own(base, tmp_path):
    edit_json(base / "generation_config.json", do_sample=False, top_k=None, top_p=None)
    tutelage.export(base, gguf=tmp_path / "a.gguf", quant="none")
    lines = [line.split() for line in (tmp_path / "a.Modelfile").read_text().splitlines()]
    found = {line[1]: float(line[2]) for line in lines if line[0] == "PARAMETER" and line[1] != "stop"}
    assert found == {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0.05, "repeat_penalty": 0.3}


def test_a_tuned_model_is_greedy_even_when_quantized_until_its_file_is_edited(base, colours, tmp_path):
    out = tutelage.sft(colours, model=str(base), out=tmp_path / "out", steps=1, eval_rows=0).out
    tutelage.quantize(out, out=tmp_path / "small", calibration=colours)
    for folder in out, out / "adapter", tmp_path / "small":
        assert load_sampling(Source("", folder)) == GREEDY
    edit_json(out / "generation_config.json", do_sample=True, temperature=0.5)
    assert load_sampling(locate(out)) == {"temperature": 0.5}
