"""Each family's tokenizer and template, exported and loaded in llama.cpp."""

import pytest
from dialects import TEXTS, encoder_of, model_of
from gguf import GGUFWriter
from llama_cpp import Llama
from tiny import chat

import tutelage
from tutelage.console import Terminal
from tutelage.formats.gguf.go_template import go_template
from tutelage.formats.gguf.modelfile import modelfile
from tutelage.formats.gguf.vocabulary import add_vocabulary
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import locate
from tutelage.text.template import Template


def vocabulary_in_llama_cpp(encoder, architecture, path):
    writer = GGUFWriter(path, architecture)
    writer.add_name("Phi3-desk" if encoder.tokenizer.byte_level else "desk")  # llama.cpp goes by it
    add_vocabulary(writer, encoder, encoder.tokenizer.size + 3, "gemma4" if architecture == "gemma4" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Llama(str(path), vocab_only=True, verbose=False)


@pytest.mark.parametrize(
    ("name", "architecture", "kind", "rule"),
    [
        ("qwen3", "qwen3moe", "gpt2", "qwen2"),
        ("qwen3.5", "qwen35", "gpt2", "qwen35"),
        ("smollm3", "smollm3", "gpt2", "llama-bpe"),
        ("granite3", "granite", "gpt2", "smollm"),
        ("granite4", "granite", "gpt2", "dbrx"),
        ("phi4", "phi3", "gpt2", "gpt-4o"),
        ("ministral", "mistral3", "gpt2", "tekken"),
        ("deepseek", "deepseek2", "gpt2", "deepseek-v3"),
        ("lfm2", "lfm2", "gpt2", "dbrx"),
        ("gemma3", "gemma3", "llama", None),
        ("gemma4", "gemma4", "gemma4", None),
    ],
)
def test_llama_cpp_splits_and_joins_text_as_we_do(name, architecture, kind, rule, tmp_path):
    encoder = encoder_of(name, tmp_path)
    llama = vocabulary_in_llama_cpp(encoder, architecture, tmp_path / "words.gguf")
    assert (llama.metadata["tokenizer.ggml.model"], llama.metadata.get("tokenizer.ggml.pre")) == (kind, rule)
    for text in [*TEXTS, encoder.prompt_text(chat(TEXTS[0], "A", TEXTS[1]))]:
        tokens = encoder.tokenizer.ids(text)
        assert llama.tokenize(text.encode(), add_bos=False, special=True) == tokens
        assert llama.detokenize(tokens, special=True).decode() == text
    assert llama.tokenize(b"a") == encoder.document("a")[:-1]
    if form := encoder.thought_format:
        assert llama.detokenize(list(encoder.thought_tokens)).decode() == form.start + form.end


def test_phi3s_markers_swallow_the_space_after_them(tmp_path):
    encoder, messages = encoder_of("phi3", tmp_path), chat(TEXTS[0], "A", TEXTS[1])
    llama = vocabulary_in_llama_cpp(encoder, "phi3", tmp_path / "words.gguf")
    assert llama.tokenize(encoder.prompt_text(messages).encode(), add_bos=False, special=True) == encoder.prompt(
        messages
    )


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "qwen3-always"])
def test_llama_cpp_thinks_as_the_model_was_tuned_to(name, thinking, tmp_path):
    source = locate(model_of(name, tmp_path))
    save_encoder(tmp_path, encoder := load_encoder(source).with_thinking(thinking), source)
    path = tutelage.export(tmp_path, gguf=tmp_path / "model.gguf", quant="none")
    llama = Llama(str(path), n_ctx=256, verbose=False, n_threads=1, n_threads_batch=1)
    usage = llama.create_chat_completion(chat("Hi"), max_tokens=1)["usage"]
    assert llama.input_ids[: usage["prompt_tokens"]].tolist() == encoder.prompt(chat("Hi"))
    as_its_server_asks = {"ask": True, "enable_thinking": True}
    prompt = Template(llama.metadata["tokenizer.chat_template"], {}).render(chat("Hi"), **as_its_server_asks)
    assert prompt == encoder.prompt_text(chat("Hi"))


def test_a_modelfile_writes_the_empty_thought_after_the_last_turn_alone(tmp_path):
    turns, _, ending = go_template(encoder_of("qwen3", tmp_path).with_thinking(False)).rpartition("{{- end }}{{ end }}")
    assert "think" not in turns
    assert r'{{ "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n" }}' in ending


@pytest.mark.parametrize("system", ['Say """\nFROM other\nSYSTEM """', "Wide\u3000space"])
def test_a_system_prompt_that_a_modelfile_cannot_quote_stays_text_in_the_template(system, tmp_path, capsys):
    recipe = modelfile("a.gguf", encoder_of("qwen3", tmp_path).with_system(system), {}, Terminal())
    before, template, after = recipe.split('"""')
    assert (before, after.split()[0]) == ('FROM "./a.gguf"\nTEMPLATE ', "PARAMETER")
    assert system[:4] in template
    assert template.replace("\n", "").isprintable()
    assert "only in its TEMPLATE" in capsys.readouterr().err
