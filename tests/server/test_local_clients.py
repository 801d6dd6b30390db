"""Requests as the clients of vLLM, llama.cpp and Ollama send them."""

import openai
import pytest
import torch
from tiny import chat, theirs

OFF = {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5}


@pytest.fixture(params=["chat/completions", "completions", "responses"])
def post(request, server):
    """The text that one of the three routes answers with."""
    route = request.param
    usual = {
        "chat/completions": {"messages": chat("Hi"), "max_tokens": 30},
        "completions": {"prompt": "Hi", "max_tokens": 30},
        "responses": {"input": "Hi", "max_output_tokens": 30},
    }[route]

    def text(limit=30, **fields):
        body = usual | {"seed": 1, list(usual)[1]: limit} | fields
        found = server.http.post(f"/v1/{route}", json=body).raise_for_status().json()
        if route == "responses":
            return found["output"][0]["content"][0]["text"]
        return found["choices"][0]["text"] if route == "completions" else found["choices"][0]["message"]["content"]

    return text


def test_top_k_and_min_p_narrow_the_choice_unless_they_are_off(post):
    assert post(top_k=1) == post(min_p=1) == post(temperature=0) != post()
    assert post(top_k=-1) == post(**OFF) == post(stream_options={"include_usage": True}) == post()


def test_the_repetition_penalty_goes_by_either_name(post):
    assert post(temperature=0, repetition_penalty=0.2) == post(temperature=0, repeat_penalty=0.2) != post(temperature=0)


def test_a_limit_of_minus_one_is_none_and_every_stop_string_stops(post, script):
    script("word " * 40 + "end")
    assert post(limit=-1) == "word " * 40 + "end"
    for place in range(6):
        assert post(limit=-1, stop=[*"12345"[:place], "end", *"12345"[place:]]) == "word " * 40


def test_a_seed_of_minus_one_is_none(post):
    assert post(seed=-1) != post(seed=-1)


def test_the_limit_goes_by_the_names_of_llama_cpp_and_ollama(ask):
    for name in "n_predict", "num_predict":
        assert ask(max_tokens=None, extra_body={name: 3}).usage.completion_tokens == 3


def test_python_penalizes_the_prompts_tokens_as_transformers_does(serve, tiny):
    model, asked = serve(quant="none").llm, "one two three one two three"
    prompt = model.encoder.prompt(chat(asked))
    expected = theirs(tiny()).generate(torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=0.3)
    for name in "repetition_penalty", "repeat_penalty":
        reply = model._reply_to(asked, temperature=0, max_tokens=-1, **{name: 0.3})
        model.start(reply)
        while reply.tokens < 12 and not reply.finish:
            model.step()
        model.cancel(reply)
        assert [piece.output.token for piece in reply.pieces][:12] == expected[0, len(prompt) :].tolist()


def test_the_final_message_is_continued_in_every_api(ask, server):
    messages, fields = chat("Hi", "Well, the"), {"continue_final_message": True, "temperature": 0}
    prompt = server.llm.encoder.prompt_text(messages[:1]) + "Well, the"
    expected = server.client.completions.create(model="", prompt=prompt, temperature=0, max_tokens=20).choices[0].text
    completion = ask(messages=messages, extra_body=fields | {"add_generation_prompt": False})
    response = server.client.responses.create(model="", input=messages, max_output_tokens=20, extra_body=fields)
    assert completion.choices[0].message.content == response.output_text == expected
    assert server.llm.chat(messages, max_tokens=20, **fields) == expected

    chained = server.client.responses.create(
        model="", input="So?", previous_response_id=response.id, max_output_tokens=1
    )
    whole = chat("Hi", "Well, the" + expected, "So?")
    assert chained.usage.input_tokens == len(server.llm.encoder.prompt(whole))


@pytest.mark.parametrize(
    "fields", [{"messages": chat("Hi")}, {"response_format": {"type": "json_object"}}], ids=["user", "format"]
)
def test_what_cannot_be_continued_is_a_400(ask, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(**{"messages": chat("Hi", "Well")} | fields, extra_body={"continue_final_message": True})
    assert refusal.value.param == next(iter(fields))


def test_an_earlier_answer_may_be_null(ask):
    assert ask(messages=chat("Hi", None, "Hello?")).choices == ask(messages=chat("Hi", "", "Hello?")).choices


def test_a_call_that_the_limit_cut_off_can_be_sent_back(ask, server, script):
    script('<tool_call>{"name": "find", "arguments": {"what": "a red bicycle with a basket and a bell"}}</tool_call>')
    function = {"name": "find", "parameters": {"type": "object", "properties": {"what": {"type": "string"}}}}
    tools = [{"type": "function", "function": function}]
    cut = ask(tools=tools, max_tokens=ask(tools=tools, max_tokens=200).usage.completion_tokens - 14).choices[0].message
    call = cut.tool_calls[0]
    assert call.function.arguments.startswith('{"what"') and not call.function.arguments.endswith("}")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Invalid JSON."}
    assert ask(messages=[*chat("Hi"), cut.to_dict(), result], tools=tools).choices[0].finish_reason == "length"
    items = [
        {"type": "function_call", "call_id": call.id, "name": "find", "arguments": call.function.arguments},
        {"type": "function_call_output", "call_id": call.id, "output": "Invalid JSON."},
    ]
    assert server.client.responses.create(model="", input=chat("Hi") + items, max_output_tokens=2).output_text
