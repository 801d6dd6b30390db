from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tiny import chat


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def test_a_completion_has_openais_shape_and_the_answer_of_the_python_api(ask, server):
    completion = ask()
    type(completion).model_validate(completion.to_dict())
    assert completion.choices[0].message.content == server.llm.chat("Hi", seed=1, max_tokens=20)
    assert completion.usage.prompt_tokens == len(server.llm.encoder.prompt(chat("Hi")))
    assert [model.id for model in server.client.models.list()] == [completion.model]


def test_the_stream_helper_builds_the_unstreamed_choices(ask, server):
    fields = {"model": "gpt-4", "messages": chat("Hi"), "seed": 5, "n": 3, "logit_bias": {"2": 3}, "max_tokens": 200}
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    said = [[(c.index, c.message.content, c.finish_reason) for c in r.choices] for r in (streamed, ask(**fields))]
    assert said[0] == said[1]
    assert len({content for _, content, _ in said[0]}) == 3


def test_characters_that_span_tokens_arrive_whole(ask, script):
    script("猫🙂")
    assert [c.choices[0].delta.content for c in ask(stream=True)] == ["", "猫", "🙂", None]
    choice = ask(logprobs=True, top_logprobs=2).choices[0]
    assert bytes(byte for token in choice.logprobs.content for byte in token.bytes).decode() == "猫🙂"
    assert (choice.message.content, choice.finish_reason) == ("猫🙂", "stop")


@pytest.mark.parametrize(("stop", "expected"), [("een bl", "red gr"), (["x", "blue!"], "red green blue")])
def test_no_part_of_a_stop_string_is_sent(ask, script, stop, expected):
    script("red green blue")
    assert text_of(ask(stop=stop, stream=True)) == ask(stop=stop).choices[0].message.content == expected


def test_usage_comes_in_a_last_chunk_and_only_when_asked_for(ask):
    *body, last = ask(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], ask().usage.total_tokens)
    assert all(chunk.choices and chunk.usage is None for chunk in [*body, *ask(stream=True)])


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_limit_goes_by_either_name(ask, name):
    completion = ask(**{"max_tokens": None, name: 3})
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (3, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_one_token_over_the_context_is_a_400_before_any_stream(ask, server, stream):
    room = server.llm.engine.max_seq_len - ask().usage.prompt_tokens
    assert ask(max_tokens=room, logit_bias={"2": -100}).usage.total_tokens == server.llm.engine.max_seq_len
    for fields in {"max_tokens": room + 1}, {"content": "word " * 1100, "max_tokens": None}:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(stream=stream, **fields)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": [{"role": "wizard", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        {"temperature": 3},
        {"n": 0},
        {"stop": ["a"] * 257},
        {"top_k": -2},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"mirostat": 2},
        {"add_generation_prompt": False},
        {"logit_bias": {"99999": 1}},
        {"top_logprobs": 2},
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"tools": [{"type": "function", "function": {"name": 'a"b'}}]},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "missing"}}},
        {"functions": [{"name": "f"}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
        {"audio": {"voice": "alloy", "format": "mp3"}},
        {"tempreature": 1},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(ask, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(extra_body=fields)
    assert refusal.value.param == next(iter(fields))
    assert set(refusal.value.body) == {"message", "type", "param", "code"}


def test_the_developer_role_and_content_parts_mean_what_the_plain_forms_do(ask):
    plain = [{"role": "system", "content": "Be brief."}, *chat("Hi")]
    other = [{"role": "developer", "content": "Be brief."}, *chat([{"type": "text", "text": "Hi"}])]
    assert ask(messages=other).choices == ask(messages=plain).choices != ask().choices


def test_a_seeded_answer_is_the_same_among_other_requests(ask):
    def answer(seed):
        return ask(f"Question {seed % 3}", seed=seed).choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(answer, range(12)))
    assert together == list(map(answer, range(12)))
    assert len(set(together)) == 12


def test_seeded_choices_are_repeatable_and_a_cached_prompt_is_counted(ask):
    first, second = (ask("Tell me a long story about a bicycle. " * 2, n=3, seed=5) for _ in range(2))
    assert first.choices == second.choices
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert second.usage.prompt_tokens_details.cached_tokens == (second.usage.prompt_tokens - 1) // 16 * 16 > 0


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_lessens_repetition(ask, penalty):
    def distinct(value):
        tokens = ask(temperature=0, logprobs=True, max_tokens=60, **{penalty: value}).choices[0].logprobs.content
        return len({token.token for token in tokens})

    assert distinct(-2) < distinct(2)


def test_a_narrow_top_p_is_greedy(ask):
    assert ask(top_p=0.001).choices == ask(temperature=0).choices != ask().choices


def test_streamed_logprobs_are_the_unstreamed_ones(ask):
    fields = {"logprobs": True, "top_logprobs": 3}
    chunks = [chunk.choices[0].logprobs for chunk in ask(stream=True, **fields)]
    whole = ask(**fields).choices[0].logprobs.content
    assert [token for part in chunks if part for token in part.content] == whole
    assert [len(token.top_logprobs) for token in whole] == [3] * 20


def test_a_window_lets_a_conversation_outgrow_the_context(serve):
    fields = {"messages": chat("word " * 400), "max_tokens": 600, "logit_bias": {"2": -100}, "model": ""}
    server = serve(window=64, cache_mb=1)
    usage = server.client.chat.completions.create(**fields).usage
    assert (usage.prompt_tokens > 256, usage.completion_tokens) == (True, 600)
