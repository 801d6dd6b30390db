"""JSON schemas and tool calls. The models are random, so only the grammar can make their answers valid."""

import json
from importlib.resources import files
from typing import Literal

import jsonschema
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from tiny import chat, make_model, make_tokenizer


class Bike(BaseModel):
    colour: Literal["red", "绿色"]
    gears: int = Field(ge=1, le=21)


class Order(BaseModel):
    bikes: list[Bike] = Field(min_length=1, max_length=2)
    note: str | None = Field(max_length=8)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


TOOLS = [tool("find", city={"type": "string", "maxLength": 12}), tool("find_all", near={"type": "boolean"})]
TRICKY = '{"city": "}\\"猫{\\\\"}'
TWO_CALLS = (
    f'Let me look.\n<tool_call>{{"name": "find", "arguments": {TRICKY}}}</tool_call>\n'
    '<tool_call>{"name": "find_all", "arguments": {"near": true}}</tool_call>'
)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def test_parse_gives_a_valid_object_for_every_choice(server):
    fields = {"model": "", "messages": chat("Hi"), "response_format": Order, "n": 16, "seed": 0, "stop": '"'}
    orders = [choice.message.parsed for choice in server.client.chat.completions.parse(**fields).choices]
    assert len({order.model_dump_json() for order in orders}) > 8
    with server.client.chat.completions.stream(**fields) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == orders


def test_a_model_that_loves_whitespace_still_closes_its_value(ask, server):
    tokenizer = server.llm.encoder.tokenizer
    blank = {token: 100 for token in range(tokenizer.size) if tokenizer.bytes_of(token).isspace()}
    schema = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
    choice = ask(response_format=as_format(schema), logit_bias=blank, max_tokens=50).choices[0]
    assert (choice.message.content, choice.finish_reason) == ('{"ok": true}', "stop")


def test_json_mode_turns_words_into_an_object(ask, script):
    script('{"a": [1, "b"]} and more')
    assert json.loads(ask(response_format={"type": "json_object"}).choices[0].message.content) == {"a": [1, "b"]}


@pytest.mark.parametrize(
    "schema", [{"type": "array", "uniqueItems": True}, {"$ref": "#/nowhere"}, {"type": "text"}], ids=str
)
def test_a_schema_that_cannot_be_guaranteed_is_a_400(ask, schema):
    with pytest.raises(openai.BadRequestError, match=r"uniqueItems|nowhere|text") as refusal:
        ask(response_format=as_format(schema))
    assert refusal.value.param == "response_format"


def test_only_a_forced_or_strict_tool_needs_a_schema_that_can_be_guaranteed(ask):
    loose = tool("tag", names={"type": "array", "uniqueItems": True})
    assert ask(tools=[loose]).choices
    strict = {"type": "function", "function": loose["function"] | {"strict": True}}
    for fields in {"tools": [loose], "tool_choice": "required"}, {"tools": [strict]}:
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            ask(**fields)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"find", "find_all"}),
        ({"type": "function", "function": {"name": "find_all"}}, {"find_all"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}, {"find"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_forced_calls_are_valid(ask, choice, names):
    choices = ask(tools=TOOLS, tool_choice=choice, n=16, max_tokens=400).choices
    assert {(each.finish_reason, each.message.content) for each in choices} == {("tool_calls", None)}
    calls = [call for each in choices for call in calls_of(each.message)]
    assert {name for name, _ in calls} == names
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), TOOLS[name == "find_all"]["function"]["parameters"])


def test_two_calls_stream_as_they_come_whole(ask, server, script):
    script(TWO_CALLS)
    fields = {"model": "", "messages": chat("Hi"), "tools": TOOLS, "max_tokens": 300, "stop": "near"}
    with server.client.chat.completions.stream(**{**fields, "tools": [strictly(t) for t in TOOLS]}) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in streamed, ask(**fields).choices[0]:
        assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert calls_of(choice.message) == [("find", TRICKY), ("find_all", '{"near": true}')]
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert [call.index for call in streamed.message.tool_calls] == [0, 1]
    assert len(ask(**fields, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def strictly(plain):
    return plain | {"function": plain["function"] | {"strict": True}}


def test_words_that_only_look_like_a_call_stay_words(ask, script):
    script("Use <tool> or <tool_ca")
    choice = ask(tools=TOOLS, max_tokens=50).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "Use <tool> or <tool_ca",
        None,
        "stop",
    )


def test_a_call_that_the_model_starts_is_made_valid_and_what_follows_it_is_not_written(ask, script):
    script('<tool_call>{"name": "find_all", "arguments": {"near": false}}</tool_call>\n\nI have now called it.')
    completion = ask(tools=TOOLS, max_tokens=200, logprobs=True)
    assert calls_of(completion.choices[0].message) == [("find_all", '{"near": false}')]
    assert "called" not in "".join(token.token for token in completion.choices[0].logprobs.content)
    script("<tool_call>nonsense")
    assert calls_of(ask(tools=TOOLS, max_tokens=200).choices[0].message)[0][0] in ("find", "find_all")


def test_tools_are_shown_to_the_model_unless_none_may_be_called(ask):
    def read(**fields):
        return ask(**fields).usage.prompt_tokens

    assert read(tools=TOOLS) > read(tools=TOOLS, tool_choice="none") == read()


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("qwen3", ("<|im_start|>", "<|im_end|>")),
        ("llama3_2", ("<|start_header_id|>", "<|eot_id|>")),
        ("mistral_nemo", ("[TOOL_CALLS]", "</s>")),
    ],
)
def test_a_call_is_read_in_the_form_that_the_template_trains(serve, script, tmp_path, name, markers):
    tokenizer = make_tokenizer(
        (files("trl") / f"chat_templates/{name}.jinja").read_text("utf-8"), markers, "<|endoftext|>"
    )
    server = serve(make_model(tmp_path / name, tokenizer=tokenizer, max_position_embeddings=2048))
    call = {"id": "000000000", "type": "function", "function": {"name": "find", "arguments": {"city": "Oslo"}}}
    turns = [*chat("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    asked = tokenizer.apply_chat_template(turns[:1], TOOLS, add_generation_prompt=True, tokenize=False)
    written = tokenizer.apply_chat_template(turns, TOOLS, tokenize=False)[len(asked) :].partition(markers[1])[0]
    script(written.rpartition("</think>\n\n")[2], tokenizer=server.llm.encoder.tokenizer)

    create = server.client.chat.completions.create
    message = create(model="", messages=chat("Hi"), tools=TOOLS).choices[0].message
    assert (message.content, calls_of(message)) == (None, [("find", '{"city": "Oslo"}')])
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3 bikes"}
    assert create(model="", messages=[*chat("Hi"), message, result], tools=TOOLS, max_tokens=1).choices


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain_chats_streams_calls_and_parses(server, script, responses):
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="any", model="gpt-4o", use_responses_api=responses)
    assert isinstance(model.with_structured_output(Order).invoke("Hi"), Order)
    script("Hello, 猫.")
    assert model.invoke("Hi").text == "".join(chunk.text for chunk in model.stream("Hi")) == "Hello, 猫."
    script(TWO_CALLS)
    first, *rest = model.bind_tools(TOOLS).stream("Hi")
    asked = sum(rest, first)
    assert [(call["name"], call["args"]) for call in asked.tool_calls] == [
        ("find", json.loads(TRICKY)),
        ("find_all", {"near": True}),
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in asked.tool_calls]
    script("Three.")
    assert model.invoke(["Hi", asked, *results]).text == "Three."
