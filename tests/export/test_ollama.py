"""Our exports in Ollama itself, if that is on PATH. conda-forge has it."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import httpx
import pytest
from dialects import DIALECTS, published, tokenizer_of
from tiny import chat, make_model, make_tokenizer, until, write_rows

import tutelage
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import locate

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")

SYSTEM = 'Say "{{ hi }}",\n\tbriefly: 猫"'
CITY = {"type": "string", "description": 'A "city": <name>, & so \\u003c on. 猫'}
FIND = {"type": "object", "properties": {"city": CITY, "days": {"type": "integer"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "Finds, fast", "parameters": FIND}},
    {
        "type": "function",
        "function": {"name": "wait", "description": "Waits", "parameters": {"type": "object", "properties": {}}},
    },
]
PLAIN = FIND | {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ONE_TOOL = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": PLAIN}}]
OSLO = "find", {"city": "Oslo", "days": 2}
RESULT = {"role": "tool", "content": '{"at": "A & B"}'}


def calling(*cities, words=""):
    calls = [{"function": {"name": "find", "arguments": {"city": city, "days": 2}}} for city in cities]
    return {"role": "assistant", "content": words, "tool_calls": calls}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home, numbers = tmp_path_factory.mktemp("ollama"), count()
    settings = {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)} | settings

    def is_up():
        with suppress(httpx.TransportError):
            return http.get("/api/version").is_success

    def create(model):
        path = tutelage.export(model, gguf=home / f"m{next(numbers)}.gguf", quant="none")
        subprocess.run(["ollama", "create", path.stem, "-f", path.with_suffix(".Modelfile")], env=env, check=True)
        return path.stem

    def ask(name, messages, tools=None, **fields):
        options = {"num_thread": 1, "num_predict": 200}
        body = {"model": name, "messages": messages, "tools": tools, "stream": False, "options": options}
        response = http.post("/api/chat", json=body | fields)
        assert response.is_success, response.text
        return response.json()

    def prompt(*request, **fields):
        return ask(*request, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]

    with (
        (home / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=env, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://{host}", timeout=120) as http,
    ):
        try:
            until(is_up)
            yield SimpleNamespace(create=create, ask=ask, prompt=prompt)
        finally:
            server.terminate()


def speaking(name, folder, family="llama"):
    """A random model with a dialect's tokenizer and template."""
    if name in DIALECTS:
        tokenizer = tokenizer_of(name)
    elif name == "llama3_2":
        tokenizer = make_tokenizer(published(name), ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"))
    else:
        tokenizer = make_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    sizes |= {
        "qwen3.5": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        "gemma4": {"vocab_size_per_layer_input": len(tokenizer), "sliding_window": 512},
    }.get(family, {})
    return make_model(folder, family, tokenizer, **sizes)


def tuned(name, family, rows, folder):
    """A model that knows these rows by heart, and so needs exactly their prompts."""
    settings = {"full": True, "lr": 0.01, "steps": 60, "eval_rows": 0, "replay": 0, "recombine": 0, "precision": "fp32"}
    base, data = speaking(name, folder / "base", family), write_rows(folder / "calls.jsonl", rows)
    return tutelage.sft(data, model=base, out=folder / "tuned", system="Help.", **settings).out


def calls_in(answer):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in answer.get("tool_calls", [])]


def with_system(model):
    source = locate(model)
    save_encoder(model, encoder := load_encoder(source).with_system(SYSTEM).with_thinking(False), source)
    return encoder


@pytest.mark.parametrize(
    "name", ["chatml", "qwen3", "qwen3.5", "granite3", "granite4", "phi4", "ministral", "gemma3", "smollm3", "llama3_2"]
)
def test_ollama_writes_the_prompts_that_the_model_was_trained_on(ollama, tmp_path, name):
    encoder = with_system(model := speaking(name, tmp_path))
    served, bos = ollama.create(model), encoder.tokenizer.decode(encoder.raw("a")[0])
    asked = chat("Where?")
    conversations = [
        (chat("Hi", "Hello", "Well?"), None),
        ([{"role": "system", "content": "Other"}, *asked], TOOLS),
        ([*asked, calling("Oslo, <b>"), RESULT], TOOLS),
        ([*asked, calling("Oslo", words="Wait."), RESULT, calling("Rome"), RESULT], TOOLS),
    ]
    if encoder.call_format.separator is not None:
        conversations.append(([*asked, calling("Oslo", "Rome"), RESULT, RESULT], TOOLS))
    for messages, tools in conversations:
        assert bos + ollama.prompt(served, messages, tools) == encoder.prompt_text(messages, tools)


@pytest.mark.parametrize(
    ("name", "family"),
    [("chatml", "llama"), ("ministral", "llama"), ("llama3_2", "llama"), ("qwen3.5", "qwen3.5"), ("gemma4", "gemma4")],
)
def test_a_model_that_was_tuned_to_call_a_tool_calls_it_and_reads_the_result(ollama, tmp_path, name, family):
    asked = chat("Where?")
    turns = [*asked, calling("Oslo"), RESULT, {"role": "assistant", "content": "There."}]
    served = ollama.create(tuned(name, family, [{"messages": turns, "tools": ONE_TOOL}], tmp_path))
    answer = ollama.ask(served, asked, ONE_TOOL, think=False)["message"]
    assert (answer["content"], calls_in(answer)) == ("", [OSLO])
    assert ollama.ask(served, [*asked, answer, RESULT], ONE_TOOL, think=False)["message"]["content"] == "There."


def test_qwen3_5s_thought_is_kept_apart_from_its_call(ollama, tmp_path):
    rows = [{"messages": [*chat("Where?"), calling("Oslo") | {"reasoning_content": "Look."}], "tools": ONE_TOOL}]
    answer = ollama.ask(ollama.create(tuned("qwen3.5", "llama", rows, tmp_path)), chat("Where?"), ONE_TOOL)["message"]
    assert (answer["thinking"].strip(), answer["content"], calls_in(answer)) == ("Look.", "", [OSLO])


def test_gemma_4_keeps_its_system_prompt_though_ollama_ignores_its_template(ollama, tmp_path):
    encoder = with_system(model := speaking("gemma4", tmp_path, "gemma4"))
    prompt = ollama.prompt(ollama.create(model), chat("Hi"), think=False)
    assert SYSTEM in prompt
    assert prompt == encoder.prompt_text(chat("Hi"))
