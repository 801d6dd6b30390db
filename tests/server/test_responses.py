import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from tiny import chat


class Find(BaseModel):
    floor: int = Field(ge=0, le=9)


TOOL = {"type": "function", "name": "find", "parameters": Find.model_json_schema(), "strict": True}
CALL = '<tool_call>{"name": "find", "arguments": {"floor": %d}}</tool_call>'
EVENTS = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def respond(server):
    usual = {"model": "", "input": "Hi", "temperature": 0, "max_output_tokens": 20}
    return lambda **fields: server.client.responses.create(**usual | fields)


def streamed(server, **fields):
    """The events, checked against the client's types, and what its helper makes of them."""
    fields = {"model": "", "input": "Hi"} | fields
    events = list(server.client.responses.create(stream=True, **fields))
    for number, event in enumerate(events):
        assert EVENTS.validate_python(event.to_dict()).sequence_number == number
    with server.client.responses.stream(**fields) as stream:
        return events, stream.get_final_response()


def test_a_response_says_what_a_chat_completion_does(respond, ask):
    response = respond(instructions="Be brief.", metadata={"ticket": "7"})
    Response.model_validate(response.to_dict())
    completion = ask(messages=[{"role": "system", "content": "Be brief."}, *chat("Hi")], temperature=0)
    assert response.output_text == completion.choices[0].message.content
    assert response.usage.total_tokens == completion.usage.total_tokens
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.metadata == {"ticket": "7"}


def test_text_streams_in_the_specified_order(server, script):
    script("猫🙂")
    events, final = streamed(server, top_logprobs=2)
    kinds = list(dict.fromkeys(event.type.removeprefix("response.") for event in events))
    assert " ".join(kinds) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done "
        "content_part.done output_item.done completed"
    )
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) == final.output_text == "猫🙂"
    assert b"".join(bytes(token.bytes) for token in final.output[0].content[0].logprobs).decode() == "猫🙂"


@pytest.mark.parametrize("words", ["Looking.", ""])
def test_each_item_is_announced_with_its_own_index(server, script, respond, words):
    script(words + CALL % 1 + "\n" + CALL % 2)
    events, final = streamed(server, tools=[TOOL])
    for response in final, respond(tools=[TOOL], max_output_tokens=200):
        assert [item.type for item in response.output] == ["message"] * bool(words) + ["function_call"] * 2
        assert (response.output_text, response.output[-1].arguments) == (words, '{"floor": 2}')
    last = len(final.output) - 1
    deltas = [event for event in events if event.type.endswith("arguments.delta") and event.output_index == last]
    assert "".join(event.delta for event in deltas) == '{"floor": 2}'


def test_parse_gives_a_valid_object(server):
    assert isinstance(
        server.client.responses.parse(model="", input="Hi", text_format=Find, temperature=0).output_parsed, Find
    )


def test_a_previous_response_is_its_items_without_its_instructions(respond):
    forced = {"tools": [TOOL], "tool_choice": {"type": "function", "name": "find"}, "max_output_tokens": 200}
    first = respond(instructions="Only for this one.", **forced)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "3 bikes"}
    chained = respond(previous_response_id=first.id, input=[result])
    spelled = respond(input=[*chat("Hi"), *first.output, result])
    assert (chained.output_text, chained.usage.input_tokens) == (spelled.output_text, spelled.usage.input_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_the_requests_of_the_vercel_ai_sdk_are_answered(server, script, stream):
    """The shapes are those of ai 7.1 with @ai-sdk/openai 4.0, which refers to earlier answers by their ids."""

    def send(items):
        fields = {"model": "desk", "input": items, "tools": [TOOL | {"strict": False}], "tool_choice": "auto"}
        response = server.client.responses.create(stream=stream, **fields)
        return list(response)[-1].response if stream else response

    def user(text):
        return {"role": "user", "content": [{"type": "input_text", "text": text}]}

    def reference(item):
        return {"type": "item_reference", "id": item.id}

    script("Looking." + CALL % 2, "Three bikes.", "Welcome.", "Welcome.", "Welcome.")
    opening = [{"role": "system", "content": "Be brief."}, user("Hi")]
    words, call = send(opening).output
    sent_call = {"type": "function_call", "call_id": call.call_id, "name": "find", "arguments": '{"floor":2}'}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"bikes":3}'}
    [answer] = send([*opening, reference(words), sent_call, result]).output
    variants = (
        [reference(words), sent_call, result, reference(answer)],
        [{"id": words.id}, reference(call), result, reference(answer)],
        [words, call, result, answer],
    )
    lengths = {send([*opening, *items, user("Thanks")]).usage.input_tokens for items in variants}
    assert len(lengths) == 1


def test_a_reference_needs_the_whole_id_of_an_item_that_is_still_stored(respond, ask, server):
    def status(*ids):
        items = [*chat("Hi"), *({"type": "item_reference", "id": each} for each in ids), *chat("And?")]
        return server.http.post("/v1/responses", json={"input": items, "max_output_tokens": 1}).status_code

    kept, unstored = respond(), respond(store=False)
    own = kept.output[0].id
    assert (status(own), status(own, own)) == (200, 400)
    others = own[:-1], "rs" + own[3:], kept.id, "msg_", "", unstored.output[0].id, "msg_" + ask().id[9:]
    assert set(map(status, others)) == {404}
    server.client.responses.delete(kept.id)
    assert status(own) == 404


def test_a_response_is_found_until_it_is_deleted_and_never_if_not_stored(respond, server):
    kept = respond()
    assert server.client.responses.retrieve(kept.id) == kept
    server.client.responses.delete(kept.id)
    for gone in kept, respond(store=False):
        with pytest.raises(openai.NotFoundError) as refusal:
            respond(previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"


def test_an_overflow_is_a_400_unless_truncation_may_drop_the_oldest_rounds(respond):
    long = chat("word " * 1100, "Yes.", "Two?", "Second.", "Hi")
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(input=long)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    cut, short = respond(input=long, truncation="auto", instructions="A"), respond(input=long[2:], instructions="A")
    assert cut.usage.input_tokens == short.usage.input_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"background": True},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "web_search_call", "id": "x"}]},
        {"input": []},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(respond, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(**fields)
    assert refusal.value.param == next(iter(fields))
