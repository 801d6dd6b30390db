"""Our GGUF files, in llama.cpp itself."""

import json
from importlib.resources import files

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from family_checks import assert_llama_cpp_agrees
from llama_cpp import Llama
from tiny import (
    CHATML,
    GPT2,
    INSTRUCT,
    NEWER,
    chat,
    edit_json,
    make_model,
    make_tokenizer,
    our_logits,
    ours,
    random_tokens,
)

import tutelage
from tutelage.engine.loading import load_for_serving
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate

TEXTS = ["Hello, it's  12345 o'clock!\n\n  Café naïve\tend. ", "猫坐在垫子上，2024年。", "🙂👍🏽 ok?!", " WE'LL see"]
DESK = files("tutelage") / "bundled/support_desk.csv"
EVEN_HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.fixture
def exported(tmp_path):
    def export(model, quant="none", **options):
        path = tutelage.export(model, gguf=tmp_path / "model.gguf", quant=quant, overwrite=True, **options)
        return Llama(str(path), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1)

    yield export
    (tmp_path / "model.gguf").unlink(missing_ok=True)


def logits_of(llama, tokens):
    llama.reset()
    llama.eval(tokens)
    return torch.tensor(llama.scores[: len(tokens)])


def assert_same_tokens(llama, model, texts=TEXTS):
    tokenizer = load_encoder(locate(model)).tokenizer
    assert [llama.tokenize(text.encode(), add_bos=False, special=True) for text in texts] == list(
        map(tokenizer.ids, texts)
    )


def assert_same_continuation(llama, model):
    answer = llama("The best thing about a bicycle is", max_tokens=12, temperature=0, repeat_penalty=1)["choices"][0][
        "text"
    ]
    assert (
        answer
        == tutelage.load(model, quant="none").complete("The best thing about a bicycle is", 12, temperature=0)
        != ""
    )


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "llama3", "yarn", "qwen2", "qwen3", "deepseek", "deepseek-lite", *NEWER]
)
def test_logits_and_greedy_tokens_are_ours(tiny, tmp_path, family):
    changes = {
        "qwen2": {"use_sliding_window": False},
        "deepseek-lite": {"attention_bias": False, "rope_parameters": None},
        "qwen3.5": EVEN_HEADS,
    }
    model = tiny(family, **changes.get(family, {}))
    assert_same_tokens(assert_llama_cpp_agrees(model, tmp_path), model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3.5", EVEN_HEADS), ("gemma4", {"hidden_size_per_layer_input": 32}), ("granite4-h", {}), ("lfm2", {})],
)
def test_hybrids_keep_their_quantized_values(tiny, exported, family, changes):
    model, tokens = tiny(family, hidden_size=96, **changes), random_tokens(60)
    expected = our_logits(load_for_serving(locate(model), "int8"), tokens)
    assert (logits_of(exported(model, "int8"), tokens) - expected).abs().mean() < 0.05 * expected.std()


def test_a_tuned_smollm2_chats_with_its_system_prompt_and_stops(exported, colours, tmp_path):
    tuned = tutelage.sft(
        colours, model=INSTRUCT, out=tmp_path / "tuned", steps=2, eval_rows=0, system='Say "{{ hi }}".'
    ).out
    edit_json(tuned / "generation_config.json", structured_outputs=None)  # llama.cpp is not held to the labels
    llama, llm, messages = (
        exported(tuned),
        tutelage.load(tuned, quant="none"),
        chat("Paint it red", "red", "And the sky?"),
    )
    assert_same_tokens(llama, tuned, [*TEXTS, llm.encoder.prompt_text(messages)])
    completion = llama.create_chat_completion(messages, temperature=0, repeat_penalty=1, max_tokens=60)
    assert completion["usage"]["prompt_tokens"] == len(llm.encoder.prompt(messages))
    assert completion["choices"][0]["message"]["content"] == llm.chat(messages, temperature=0, max_tokens=60)
    assert completion["choices"][0]["finish_reason"] == "stop"
    recipe = (tmp_path / "model.Modelfile").read_text()
    assert recipe.startswith('FROM "./model.gguf"')
    assert r'{{- else }}{{ "<|im_start|>system\nSay \x22{{ hi }}\x22.<|im_end|>\n<|im_start|>user\n" }}' in recipe
    assert 'SYSTEM """Say "{{ hi }}"."""' in recipe
    assert 'PARAMETER stop "<|im_end|>"' in recipe


def test_gpt2_is_ours_and_survives_8_bits(exported):
    llama = exported(GPT2)
    assert_same_tokens(llama, GPT2)
    assert_same_continuation(llama, GPT2)
    tokens = llama.tokenize(DESK.read_bytes()[:600])
    truth, guess = (logits_of(each, tokens).log_softmax(-1) for each in (llama, exported(GPT2, "int8")))
    assert (truth.exp() * (truth - guess)).sum(-1).mean() < 0.005


@pytest.mark.parametrize("preset", ["llama", "deepseek"])
def test_a_model_pretrained_here_is_ours_and_all_of_it_is_quantized(exported, tmp_path, preset, capsys):
    (text := tmp_path / "desk.txt").write_bytes(DESK.read_bytes() + TEXTS[1].encode() * 9)
    model = tutelage.pretrain(text, out=tmp_path / "new", preset=preset, depth=2, steps=30, eval_rows=0).out
    llama = exported(model)
    assert_same_tokens(llama, model)
    assert_same_continuation(llama, model)
    exported(model, "int8")
    assert "Stored as floats" not in capsys.readouterr().err


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_quantized_values_are_kept_exactly(tiny, exported, tmp_path, quant, capsys):
    tutelage.quantize(tiny(hidden_size=96), quant=quant, out=tmp_path / "small", calibration_tokens=512)
    llama, model, tokens = exported(tmp_path / "small", "auto"), ours(tmp_path / "small"), random_tokens(60)
    assert "not whole blocks of 32: 2 tensors" in capsys.readouterr().err  # of the width 172
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    layer, kind = model.layers["1"], {"int8": "Q8_0", "int4": "Q4_0"}[quant]
    for name, matrix, expected in (
        ("blk.1.attn_v", layer.mixer.v, kind),
        ("blk.1.ffn_down", layer.mlp.down, "F32"),
        ("token_embd", model.head, "Q8_0"),
    ):
        tensor = stored[f"{name}.weight"]
        assert tensor.tensor_type.name == expected
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), matrix.weight.detach())
    expected = our_logits(model, tokens)
    assert (logits_of(llama, tokens) - expected).abs().mean() < 0.03 * expected.std()


def retrained(tokenizer, folder, family, **changes):
    tokenizer = tokenizer.train_new_from_iterator([DESK.read_text("utf-8"), *TEXTS * 9], 700, show_progress=False)
    return make_model(folder, family, tokenizer, vocab_size=len(tokenizer) + 5, **changes)


def test_qwens_rule_for_splitting_text_is_declared(exported, tmp_path):
    model = retrained(transformers.Qwen2Tokenizer(), tmp_path / "qwen", "qwen3")
    llama = exported(model)
    assert llama.metadata["tokenizer.ggml.pre"] == "qwen2"
    assert_same_tokens(llama, model)


def test_a_sentencepiece_vocabulary_is_declared(exported, tmp_path):
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator([DESK.read_text("utf-8")], 400, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *list(learned["vocab"])[1:]]
    tokenizer = transformers.LlamaTokenizer(
        {s: i for i, s in enumerate(spellings)}, list(map(tuple, learned["merges"]))
    )
    model = make_model(tmp_path / "llama", tokenizer=tokenizer, vocab_size=len(spellings))
    assert_same_tokens(exported(model), model, TEXTS[:3])


@pytest.mark.parametrize(
    ("family", "words"),
    [("gpt2-relu", "activation relu"), ("mistral", "sliding attention window"), ("qwen3.5", "recurrent heads")],
)
def test_what_gguf_cannot_express_is_refused_by_name(tiny, exported, tmp_path, family, words):
    with pytest.raises(tutelage.UserError, match=words):
        exported(tiny(family))
    assert not list(tmp_path.iterdir())


def test_an_unknown_rule_for_splitting_and_an_existing_file_are_refused(tiny, exported, tmp_path):
    tokenizer = make_tokenizer(CHATML)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(tutelage.UserError, match="splits text"):
        exported(make_model(tmp_path / "odd", tokenizer=tokenizer))
    exported(tiny())
    with pytest.raises(tutelage.UserError, match="--overwrite"):
        tutelage.export(tiny(), gguf=tmp_path / "model.gguf")
