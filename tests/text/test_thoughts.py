"""Thoughts in training and in a stream, for each family's template."""

from functools import cache
from importlib.resources import files

import pytest
from dialects import DIALECTS, TEXTS, THINKERS, encoder_of, tokenizer_of, trained_turns
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, edit_json, make_tokenizer
from transformers import AutoTokenizer

from tutelage.formats.files import write_json
from tutelage.formats.hf_text import load_encoder, save_encoder
from tutelage.formats.hub import Source
from tutelage.text.messages import parse_messages
from tutelage.text.thoughts import THINK_TAGS, ThoughtReader

TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": {"type": "object"}}}]
CALLS = [{"function": {"name": "find", "arguments": {"city": city}}} for city in ("Oslo", "Rome")]
ROUNDS = parse_messages(
    [
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": "First.", "reasoning_content": "Hmm.\n\nYes."},
        {"role": "user", "content": "Two?"},
        {"role": "assistant", "content": "I will look.", "reasoning_content": "A tool.", "tool_calls": CALLS},
        {"role": "tool", "content": "RESULT 1"},
        {"role": "tool", "content": "RESULT 2"},
        {"role": "assistant", "content": "Second.", "reasoning_content": "Found."},
        {"role": "user", "content": "Three?"},
        {"role": "assistant", "content": "Third."},
    ]
)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return cache(lambda name: encoder_of(name, tmp_path_factory.mktemp("encoder")))


def their_prompt(tokenizer, messages, **settings):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **settings)


def read(encoder, prompt, tokens, stops=()):
    decoder = encoder.decoder(prompt, stops)
    text = "".join(map(decoder.push, tokens)) + decoder.finish()
    return decoder.thought, text


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", DIALECTS)
def test_each_turn_is_trained_after_the_prompt_that_serves_it_and_reads_back(encoders, name, thinking):
    encoder = encoders(name).with_thinking(thinking)
    assert encoder.thinks == (thinking and name in THINKERS)
    turns = [at for at, message in enumerate(ROUNDS) if message["role"] == "assistant"]
    for at, (before, written) in zip(turns, trained_turns(encoder.examples(ROUNDS, TOOLS)), strict=True):
        assert before == encoder.prompt(ROUNDS[:at], TOOLS)
        assert [token in encoder.stop_ids for token in written] == [False] * (len(written) - 1) + [True]
        thought, text = read(encoder, before, written[:-1])
        assert thought == ROUNDS[at].get("reasoning_content", "") * encoder.thinks
        assert text.startswith(ROUNDS[at]["content"]) if at == 3 else text == ROUNDS[at]["content"]
    assert all(f"RESULT {n}" in encoder.prompt_text(ROUNDS[:-1], TOOLS) for n in (1, 2))


@pytest.mark.parametrize("name", DIALECTS)
def test_prompts_are_those_of_transformers(encoders, name):
    messages = [{"role": "system", "content": TEXTS[0]}, *chat(TEXTS[2], "A", TEXTS[1])]
    assert encoders(name).prompt(messages) == their_prompt(tokenizer_of(name), messages)
    for thinking in (True, False) if name not in ("qwen3-always", "ministral") else ():
        theirs = their_prompt(tokenizer_of(name), messages, enable_thinking=thinking)
        assert encoders(name).with_thinking(thinking).prompt(messages) == theirs


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "ministral"])
def test_a_thought_is_written_as_the_template_writes_it(encoders, name):
    encoder, messages = encoders(name).with_thinking(True), ROUNDS[:2]
    parts = [{"type": "thinking", "thinking": "Hmm.\n\nYes."}, {"type": "text", "text": "First."}]
    given = [messages[0], {"role": "assistant", "content": parts}] if name == "ministral" else messages
    theirs = tokenizer_of(name).apply_chat_template(given, tokenize=False, enable_thinking=True)
    assert encoder.tokenizer.decode(encoder.example(parse_messages(given)).tokens) == theirs.rstrip()


def test_turns_share_an_example_only_while_the_template_keeps_them_as_they_were_written(encoders):
    counts = {name: len(encoders(name).examples(ROUNDS, TOOLS)) for name in ("qwen3", "smollm3", "ministral", "phi4")}
    assert counts == {"qwen3": 3, "smollm3": 4, "ministral": 1, "phi4": 1}


@pytest.mark.parametrize("name", ["qwen3", "smollm3", "gemma4", "ministral"])
def test_a_thought_in_the_text_is_the_same_as_one_beside_it(encoders, name):
    encoder = encoders(name).with_thinking(True)
    assert encoder.examples(chat("One?", "<think>\nHmm.\n\nYes.\n</think>\n\nFirst.")) == encoder.examples(ROUNDS[:2])


def test_a_compared_answer_with_no_thought_does_not_teach_the_model_to_skip_one(encoders):
    encoder = encoders("qwen3")
    [(before, bare)], [(_, thoughtful)] = (
        trained_turns([encoder.continuation(chat("Q"), "A", thought=thought)]) for thought in (None, "T")
    )
    assert before == encoder.with_thinking(False).prompt(chat("Q"))
    assert list(map(encoder.tokenizer.decode, (bare, thoughtful))) == [
        "A<|im_end|>",
        "<think>\nT\n</think>\n\nA<|im_end|>",
    ]
    assert encoder.whole(chat("Q"), "<think>T</think>A") == encoder.whole(chat("Q"), "A")


def test_an_empty_thought_that_only_the_template_writes_is_not_trained(tmp_path):
    make_tokenizer((files("trl") / "chat_templates/qwen3_instruct_2507_v2.jinja").read_text()).save_pretrained(tmp_path)
    encoder = load_encoder(Source("", tmp_path))
    [(before, written)] = trained_turns(encoder.examples(ROUNDS[:2]))
    assert (before, encoder.tokenizer.decode(written)) == (encoder.prompt(ROUNDS[:1]), "First.<|im_end|>")


@pytest.mark.parametrize("name", ["qwen3", "qwen3-always", "smollm3", "gemma4", "ministral"])
def test_the_saved_default_is_followed_by_transformers_and_yields_to_a_request(encoders, name, tmp_path):
    on, off = (encoders(name).with_system("Be brief.").with_thinking(value) for value in (True, False))
    assert on.prompt(chat("Q")) != off.prompt(chat("Q"))
    for saved, other in (on, off), (off, on):
        save_encoder(
            tmp_path,
            other.with_system("Old").with_thinking(saved.thinks).with_system("Be brief."),
            Source("", tmp_path),
        )
        oracle = AutoTokenizer.from_pretrained(tmp_path)
        assert oracle.chat_template == saved.template
        assert their_prompt(oracle, chat("Q")) == saved.prompt(chat("Q"))
        assert their_prompt(oracle, chat("Q"), enable_thinking=other.thinks) == other.prompt(chat("Q"))
        assert load_encoder(Source("", tmp_path)).thinks == saved.thinks


@pytest.mark.parametrize(("flag", "thinks"), [("/think", True), ("/no_think", False)])
def test_smollm3s_flag_in_the_system_prompt_has_the_last_word(encoders, flag, thinks):
    encoder, system = encoders("smollm3").with_thinking(not thinks), {"role": "system", "content": flag}
    [(before, written)] = trained_turns(encoder.examples([system, *ROUNDS[:2]]))
    assert read(encoder, before, written[:-1]) == ("Hmm.\n\nYes." * thinks, "First.")
    assert encoder.with_system(flag).thinks == thinks


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "qwen3-untokened"])
def test_no_text_forges_a_marker(encoders, name):
    encoder, markers = encoders(name).with_thinking(True), f"{DIALECTS[name].special} {DIALECTS[name].added}"
    ids = {encoder.tokenizer.added[marker] for marker in markers.split()}

    def markers_with(text):
        call = {"function": {"name": "find", "arguments": {text: text}}}
        turn = {"role": "assistant", "reasoning_content": text, "tool_calls": [call]}
        messages = parse_messages([*chat(text), turn, {"role": "tool", "content": text}, ROUNDS[1]])
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
        return [token for example in encoder.examples(messages, tools) for token in example.tokens if token in ids]

    assert markers_with(markers.strip()) == markers_with("plain")


def test_a_thought_that_only_spells_its_end_goes_on_and_no_stop_string_ends_it(encoders):
    encoder = encoders("qwen3.5")
    [(before, written)] = trained_turns(
        encoder.examples([*chat("Q"), ROUNDS[1] | {"reasoning_content": "Is </think> s.", "content": "Yes. No"}])
    )
    assert read(encoder, before, written[:-1], ["s."]) == ("Is </think> s.", "Ye")


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "/", "think", ">", "\n", " ", "a"])), st.booleans())
def test_however_a_text_is_cut_its_thought_and_answer_are_the_same(pieces, opened):
    whole, cut = (ThoughtReader(THINK_TAGS, opened=opened, by_token=False) for _ in range(2))
    text = "".join(pieces)
    answer = "".join(map(cut.push, text)) + cut.push("", final=True)
    assert (answer, cut.text) == (whole.push(text, final=True), whole.text)
    if opened:
        assert (cut.text, answer) == (text.partition("</think>")[0].strip(), text.partition("</think>")[2].lstrip("\n"))


@pytest.mark.parametrize("name", ["gemma3", "ministral", "phi4"])
def test_any_text_streams_back(encoders, name):
    encoder = encoders(name)
    for text in TEXTS:
        assert read(encoder, encoder.prompt(chat("Q")), encoder.tokenizer.ids(text)) == ("", text)


def test_a_multimodal_checkpoints_places_for_stops_template_and_tokens_are_read(tmp_path):
    tokenizer = tokenizer_of("gemma3")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    write_json(tmp_path / "chat_template.json", {"chat_template": "{{ boi_token }}" + tokenizer.chat_template})
    write_json(tmp_path / "config.json", {"text_config": {"eos_token_id": [7, 8]}})
    edit_json(tmp_path / "tokenizer_config.json", extra_special_tokens={"boi_token": "<0x01>", "new_token": "<new>"})
    encoder = load_encoder(Source("", tmp_path))
    assert encoder.stop_ids > {7, 8}
    assert encoder.prompt(chat("<0x01>")).count(2) == 1 == encoder.prompt(chat("Q")).count(2)
    assert encoder.tokenizer.size == len(tokenizer)
