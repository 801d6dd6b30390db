"""Thoughts and each family's tool calls, through the official client."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema
import openai
import pytest
from dialects import DIALECTS, THINKERS, model_of, scripted
from serving import running
from tiny import chat

import tutelage
from tutelage.data.reader import read
from tutelage.text.messages import parse_messages

THOUGHT = "Is it {猫}? END\n\nYes."
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "near": {"type": "boolean"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("find", "find_all")]
CALLS = [("find_all", {"city": '12 "猫"\n{\\}, a:b', "near": True}), ("find", {"city": "null"})]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    def start(name):
        folder = tmp_path_factory.mktemp("model")
        return stack.enter_context(running(model_of(name, folder), quant="none", workspace=folder / "workspace"))

    with ExitStack() as stack:
        yield cache(start)


@pytest.fixture
def saying(servers, monkeypatch):
    """A server whose model wants to write this turn as training would have taught it."""

    def arrange(name, content, calls=(), thought=THOUGHT):
        server = servers(name)
        encoder = server.llm.encoder.with_thinking(bool(thought))
        calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
        turn = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": calls}
        example = encoder.example(parse_messages([*chat("Hi"), turn]), TOOLS if calls else None)
        text = encoder.tokenizer.decode(example.tokens[at] for at in example.targets)
        monkeypatch.setattr("tutelage.server.turns.Sampler", scripted(encoder.tokenizer, text))
        return server

    return arrange


def both_ways(server, **fields):
    """The message, which must be the same streamed and whole."""
    fields = {"model": "", "messages": chat("Hi"), "max_tokens": 400, "reasoning_effort": "high"} | fields
    whole = server.client.chat.completions.create(**fields).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in server.client.chat.completions.create(**fields, stream=True)]
    for field in "content", "reasoning_content":
        assert "".join(getattr(delta, field, None) or "" for delta in deltas) == (getattr(whole, field, None) or "")
    parts = [part for delta in deltas for part in delta.tool_calls or []]
    for index, call in enumerate(whole.tool_calls or []):
        assert "".join(part.function.arguments for part in parts if part.index == index) == call.function.arguments
    return whole


@pytest.mark.parametrize(
    "name", [name for name in DIALECTS if name not in ("qwen3-always", "gemma4-first", "gemma4-large", "deepseek")]
)
def test_a_thought_words_and_calls_are_told_apart(saying, name):
    server = saying(name, "Let me look.", CALLS)
    message = both_ways(server, tools=TOOLS, stop="END")
    assert getattr(message, "reasoning_content", None) == (THOUGHT if name in THINKERS else None)
    assert message.content == "Let me look."
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in message.tool_calls]
    assert server.client.chat.completions.create(
        model="", messages=[*chat("Hi"), message, *results], tools=TOOLS, max_tokens=1
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3-untokened", "qwen3.5", "gemma4", "ministral"])
def test_a_schema_and_a_forced_call_bind_the_answer_and_leave_the_thought_free(saying, name):
    server = saying(name, "Words, which are not allowed.")
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    answer_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    tools = [{"type": "function", "function": {"name": "pick", "parameters": schema}}]
    message = both_ways(server, response_format=answer_format, temperature=0)
    called = both_ways(server, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
    assert message.reasoning_content == called.reasoning_content == THOUGHT
    direct = both_ways(server, response_format=answer_format, temperature=0, reasoning_effort="none")
    assert not hasattr(direct, "reasoning_content")
    for text in message.content, called.tool_calls[0].function.arguments, direct.content:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "minimal"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
    ],
    ids=str,
)
def test_a_request_switches_thinking(servers, fields, thinking):
    server = servers("qwen3")
    usage = server.client.chat.completions.create(model="", messages=chat("Hi"), max_tokens=1, extra_body=fields).usage
    assert usage.prompt_tokens == len(server.llm.encoder.with_thinking(thinking).prompt(chat("Hi")))


@pytest.mark.parametrize("settings", [{"enable_thinking": "no"}, {"messages": []}, []], ids=str)
def test_other_settings_for_the_template_are_a_400(servers, settings):
    with pytest.raises(openai.BadRequestError, match="chat_template_kwargs"):
        both_ways(servers("qwen3"), extra_body={"chat_template_kwargs": settings})


def test_log_probabilities_are_the_answers_and_usage_counts_the_rest(saying):
    server = saying("qwen3", "Yes, it is.")
    completion = server.client.chat.completions.create(model="", messages=chat("Hi"), logprobs=True)
    tokens, usage = completion.choices[0].logprobs.content, completion.usage
    assert "".join(token.token for token in tokens) == "Yes, it is."
    assert usage.completion_tokens_details.reasoning_tokens == usage.completion_tokens - len(tokens) - 1


def test_a_limit_that_falls_in_the_thought_leaves_no_answer_and_the_chat_goes_on(saying):
    server = saying("ministral", "Yes.")
    message = both_ways(server, max_tokens=4)
    assert message.content == "" != message.reasoning_content and THOUGHT.startswith(message.reasoning_content)
    assert both_ways(server, messages=chat("Hi", "", "Well?")).content == "Yes."
    response = server.client.responses.create(model="", input="Hi", max_output_tokens=4)
    assert [(item.type, item.status) for item in response.output] == [("reasoning", "incomplete")]


def test_a_response_has_a_reasoning_item_which_the_model_is_given_back(saying):
    server = saying("gemma4", "Let me look.", CALLS[1:])
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    fields = {"model": "", "tools": tools, "reasoning": {"effort": "medium", "summary": "auto"}}
    with server.client.responses.stream(input="Hi", **fields) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert [event.output_index for event in events if event.type == "response.output_item.done"] == [0, 1, 2]
    streamed = "".join(event.delta for event in events if event.type == "response.reasoning_text.delta")
    assert streamed == response.output[0].content[0].text == THOUGHT
    assert response.output_text == "Let me look."
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    def read_tokens(*items, **more):
        result = {"type": "function_call_output", "call_id": response.output[2].call_id, "output": "3"}
        next_ = server.client.responses.create(input=[*items, result], max_output_tokens=1, **fields | more)
        return next_.usage.input_tokens

    items = [*chat("Hi"), *(item.model_dump() for item in response.output)]
    assert read_tokens(*items) == read_tokens(previous_response_id=response.id) > read_tokens(items[0], *items[2:])


def test_rated_answers_keep_their_thoughts_through_an_export(saying, tmp_path):
    ids = []
    for answer in "Good.", "Bad.":
        server = saying("smollm3", answer, thought=f"Say {answer}")
        ids.append(server.client.chat.completions.create(model="", messages=chat("Hi")).id)
    server.http.post("/v1/feedback", json={"completion_id": ids[0], "rejected_id": ids[1]}).raise_for_status()
    for stage in "dpo", "kto":
        rows = read([tutelage.export_feedback(workspace=server.workspace, out=tmp_path / "a.jsonl", stage=stage)]).rows
        found = {answer: row.thought(answer) for row in rows for answer in row.answers}
        assert found == {"Good.": "Say Good.", "Bad.": "Say Bad."}
