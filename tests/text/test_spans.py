"""Which tokens of a conversation are trained, for any texts, weights and number of rounds."""

from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import CHATML, make_tokenizer

from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Source

MARKERS = "<|im_start|>", "<|im_end|>"
LLAMA = "<s>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
TEMPLATES = {
    "chatml": (CHATML, MARKERS),
    "llama3": ((files("trl") / "chat_templates/llama3.jinja").read_text("utf-8"), LLAMA, "<s>"),
    "numbered": (CHATML.replace("<|im_start|>{{", "{{ loop.index }}<|im_start|>{{"), MARKERS),
    "last turn differs": (
        CHATML.replace("{{ m.content }}", "{{ 'Now: ' if loop.last and m.role == 'user' }}{{ m.content }}"),
        MARKERS,
    ),
}
WORDS = st.lists(st.sampled_from(["a", "猫", "🙂", " ", "\n", "assistant\n", "{{", *MARKERS, LLAMA[-1]]), max_size=4)
TEXTS = WORDS.map(lambda words: f"({''.join(words)})")


@pytest.fixture(scope="module", params=TEMPLATES)
def encoder(request, tmp_path_factory):
    make_tokenizer(*TEMPLATES[request.param]).save_pretrained(folder := tmp_path_factory.mktemp("spans"))
    return load_encoder(Source("tiny", folder))


@settings(max_examples=40)
@given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), min_size=1, max_size=6), st.booleans())
def test_exactly_the_weighted_answers_are_trained_each_with_one_end_token(encoder, rounds, system):
    messages = [{"role": "system", "content": rounds[0][1]}] * system
    for question, answer, trained in rounds:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "weight": trained}]
    end, answers = encoder.tokenizer.settings["eos_token"], [answer for _, answer, trained in rounds if trained]
    examples = encoder.examples(messages)
    targets = [example.tokens[index] for example in examples for index in example.targets]
    assert encoder.tokenizer.decode(targets) == "".join(answer + end for answer in answers)
    assert targets.count(encoder.end_of_text) == len(answers)
    assert examples[-1].tokens.count(encoder.end_of_text) in (len(messages), *trained_ends(messages)[-1:])


def trained_ends(messages):
    return [number for number, message in enumerate(messages, 1) if message.get("weight")]
