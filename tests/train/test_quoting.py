"""A record's fields and a call's arguments that always quoted the prompt in training can only quote it when served."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import running
from tiny import chat, write_rows

import tutelage
from tutelage.data.task_kind import structured_outputs
from tutelage.engine.grammar import Grammars
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.general_rows import exchange
from tutelage.text.quotes import MAX_QUOTED, is_quote

CITIES = "Oslo", "São Paulo", "New York", "Rome", "Nice"


@pytest.fixture(scope="module")
def allows(tiny):
    encoder = load_encoder(locate(tiny()))
    size = len(encoder.tokenizer.vocabulary())
    grammars = Grammars(encoder, size)

    def allows(text, answer):
        constraint = grammars.record(["city"], text)
        for token in [*encoder.tokenizer.ids(answer), min(encoder.stop_ids)]:
            if not constraint.bitmask(size)[token // 8] >> token % 8 & 1:
                return False
            constraint.take(token)
        return True

    return allows


def test_a_field_quotes_only_if_every_row_shows_it():
    def record(at, city):
        fixed = {"city": city, "kind": "trip", "count": at, "rare": None if at else "go", "part": city[:-1]}
        return fixed | {"verb": "go" if at else "travel"}

    rows = [exchange(f"Please go to {city}, {at}", json.dumps(record(at, city))) for at, city in enumerate(CITIES * 2)]
    for row in rows:
        row.messages.insert(0, {"role": "system", "content": "The kind is trip or stay."})
    assert structured_outputs(rows) == {"json": {"type": ["object"]}, "quoting": ["city"]}
    assert structured_outputs(rows, '{"city": "none"}') == {"json": {"type": ["object"]}}


def test_the_grammar_holds_only_the_quoting_fields_to_whole_words(allows):
    text = 'From Minnesota to São "Paulo"\nnow'
    for record in {}, {"city": None}, {"n": [1, {"city": "x"}], "city": "Minnesota"}, {"city": 'São "Paulo"\nnow'}:
        assert allows(text, json.dumps(record))
        assert allows(text, json.dumps(record, ensure_ascii=False, separators=(",", ":")))
    for city in "Minnissa", "Minne", " Minnesota", "Minnesota São", 3:
        assert not allows(text, json.dumps({"city": city}))
    assert allows("", '{"city": ""}')
    assert allows(" ".join(map(str, range(MAX_QUOTED)))[:MAX_QUOTED], '{"city": "1001 1002"}')


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text('ab1 é中"\\/\n😀', max_size=12), st.integers(0, 12), st.integers(0, 12))
def test_the_grammar_allows_just_what_counts_as_a_quote_in_training(allows, text, start, stop):
    assert allows(text, json.dumps({"city": text[start:stop]})) == is_quote(text[start:stop], text)


def test_a_served_record_model_quotes_its_prompt(tiny, tmp_path, monkeypatch):
    rows = [{"prompt": f"Go to {city} at {at}", "completion": {"city": city}} for at, city in enumerate(CITIES * 2)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    out = tutelage.sft(data, model=tiny(), out=tmp_path / "m", steps=40, full=True, lr=3e-3, eval_rows=0).out
    llm = tutelage.load(out)
    assert json.loads(llm.chat("Go to Lima at 3"))["city"] in "Go to Lima at 3"
    monkeypatch.setattr("tutelage.engine.llm.MAX_QUOTED", 5)
    assert json.loads(llm.chat("Go to Lima at 3"))["city"] not in "Go to Lima at 3"


def test_a_served_tool_model_quotes_its_prompt_and_still_chats(tiny, tmp_path):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}, "by": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "go", "parameters": parameters}}]

    def row(at, city):
        call = {"function": {"name": "go", "arguments": {"city": city, "by": "air"}}}
        return {
            "messages": [*chat(f"Go to {city} at {at}"), {"role": "assistant", "tool_calls": [call]}],
            "tools": tools,
        }

    data = write_rows(tmp_path / "a.jsonl", [row(at, city) for at, city in enumerate(CITIES * 2)])
    options = {"steps": 60, "full": True, "lr": 3e-3, "eval_rows": 0, "replay": 0}
    out = tutelage.sft(data, model=tiny(max_position_embeddings=512), out=tmp_path / "m", **options).out
    saved = json.loads((out / "generation_config.json").read_text())
    assert saved["structured_outputs"] == {"quoting_arguments": {"go": ["city"]}}
    assert tutelage.load(out).constraint_for(chat("Hello")) is None
    with running(out, workspace=tmp_path / "workspace") as server:
        answer = server.client.chat.completions.create(model="m", messages=chat("Go to Lima at 3"), tools=tools)
    arguments = json.loads(answer.choices[0].message.tool_calls[0].function.arguments)
    assert (arguments["city"] in "Go to Lima at 3", arguments["by"]) == (True, "air")
