import pytest
from tiny import chat

import tutelage
from tutelage.engine.generate import generate
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError


@pytest.fixture
def llm(tiny):
    return tutelage.load(tiny(), quant="none")


def test_seeded_answers_equal_the_streamed_ones_also_at_a_stop_string(llm, monkeypatch):
    prompts, sampling = [llm.encoder.prompt(chat(text)) for text in ("Hi", "Bye", "Hi")], SamplingParams(seed=3)
    stop = generate(llm.engine, llm.encoder, prompts, 20, sampling, first_stream=5)[0].text[-4:]
    monkeypatch.setattr(type(llm.encoder), "stop_strings", [stop])
    replies = [llm.reply([], prompt, Sampler(sampling, 5 + i), 20) for i, prompt in enumerate(prompts)]
    llm.answers(replies)
    found = generate(llm.engine, llm.encoder, prompts, 20, sampling, first_stream=5)
    assert [(own.text, own.finish, len(own.tokens)) for own in found] == [(r.text, r.finish, r.tokens) for r in replies]
    assert found[0].finish == "stop" and found[0].text != found[2].text


def test_limits_are_clamped_to_the_context(llm):
    prompts = [[5] * (llm.engine.max_seq_len - room) for room in (20, 3, 0, -1)]
    found = generate(llm.engine, llm.encoder, prompts, 8, raw=True, ignore_eos=True)
    assert [(len(own.tokens), own.finish) for own in found] == [(8, "length"), (3, "length"), (0, None), (0, None)]


def test_a_broken_model_raises(llm):
    llm.engine.model.norm.weight.data.fill_(float("nan"))
    with pytest.raises(UserError, match="not finite"):
        generate(llm.engine, llm.encoder, [[5, 6]], 4)
