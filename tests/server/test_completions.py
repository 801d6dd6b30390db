import math

import openai
import pytest
from tiny import make_model, make_tokenizer, their_logits, theirs

TEXT = "Where is my 猫?"


@pytest.fixture
def complete(server):
    return lambda **fields: server.client.completions.create(**{"model": "", "prompt": TEXT, "seed": 1} | fields)


def test_a_completion_is_the_python_apis_and_has_16_tokens_by_default(complete, server):
    completion = complete()
    type(completion).model_validate(completion.to_dict())
    assert completion.choices[0].text == server.llm.complete(TEXT, max_tokens=16, seed=1)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (16, "length")


def test_each_form_of_prompt_gives_its_own_choices_in_order(complete, server):
    ids = server.llm.encoder.tokenizer.ids
    alone = [choice.text for text in (TEXT, "Hi") for choice in complete(prompt=text, n=2).choices]
    for prompt in [TEXT, "Hi"], [ids(TEXT), ids("Hi")]:
        completion = complete(prompt=prompt, n=2)
        assert [(choice.index, choice.text) for choice in completion.choices] == list(enumerate(alone))
        assert completion.usage.prompt_tokens == len(ids(TEXT) + ids("Hi"))
    assert complete(prompt=ids(TEXT)).choices[0].text == alone[0]


@pytest.mark.parametrize("bos", [None, "<|endoftext|>"])
def test_an_echo_scores_the_prompt_as_transformers_does(serve, tmp_path, bos):
    tokenizer = make_tokenizer(bos=bos)
    folder = make_model(tmp_path / "model", tokenizer=tokenizer)
    tokens = tokenizer(TEXT).input_ids
    expected = their_logits(theirs(folder), tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    completion = serve(folder, quant="none").client.completions.create(
        model="", prompt=TEXT, echo=True, logprobs=1, max_tokens=0
    )
    choice = completion.choices[0]
    assert (choice.text, completion.usage.completion_tokens) == (TEXT, 0)
    assert choice.logprobs.token_logprobs == pytest.approx(expected if bos else [None, *expected], abs=1e-4)
    assert choice.logprobs.text_offset[-4:] == [TEXT.index("猫")] * 3 + [TEXT.index("?")]


def test_logprobs_are_finite_under_tight_sampling_and_stream_as_they_come_whole(complete):
    fields = {"echo": True, "logprobs": 5, "top_p": 0, "logit_bias": {"7": 100}}
    whole, chunks = complete(**fields).choices[0], [chunk.choices[0] for chunk in complete(stream=True, **fields)]
    assert all(math.isfinite(value) for top in whole.logprobs.top_logprobs[1:] for value in top.values())
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name, values in whole.logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


def test_a_stop_string_ends_the_answer_and_not_the_echo(complete, script):
    script(" Here. Where else?")
    choice = complete(echo=True, stop="Where", max_tokens=50).choices[0]
    assert (choice.text, choice.finish_reason) == (TEXT + " Here. ", "stop")


def test_best_of_keeps_the_likeliest(complete):
    tries = complete(n=5, logprobs=0).choices
    best = max(tries, key=lambda choice: sum(choice.logprobs.token_logprobs))
    assert [(choice.text, choice.logprobs) for choice in complete(best_of=5).choices] == [(best.text, None)]


@pytest.mark.parametrize(
    "fields", [{"suffix": "end"}, {"prompt": [99999]}, {"prompt": []}, {"best_of": 2, "stream": True}], ids=str
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(complete, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(**fields)
    assert refusal.value.param == next(iter(fields))
