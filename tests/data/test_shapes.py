import pytest

from tutelage.errors import UserError

GOOD = {"prompt": "Hi", "completion": "Hello"}


def user(content):
    return {"role": "user", "content": content}


def llm(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def chat(*messages, **extra):
    return {"messages": list(messages), **extra}


def test_sharegpt_mixes_role_aliases_and_names_a_misspelt_role(load, said, refused):
    speakers = [("human", "gpt"), ("user", "assistant"), ("human", "asistant")]
    rows = [
        {"system": "S", "conversations": [{"from": a, "value": "Q"}, {"from": b, "value": "A"}]} for a, b in speakers
    ]
    data = load("a.jsonl", rows)
    assert said(data) == [("S", "Q", "A")] * 2
    assert [message["role"] for message in data.rows[0].messages] == ["system", "user", "assistant"]
    assert "message 2: unknown role 'asistant'" in refused(data)["a.jsonl:3"]


def test_alpaca_outputs_that_are_not_text_are_trained_as_json(load, said, refused):
    data = load("a.jsonl", [{"instruction": "Q", "output": output} for output in ("A", 42, {"city": "北京"}, 0, None)])
    assert said(data) == [("Q", "A"), ("Q", "42"), ("Q", '{"city": "北京"}'), ("Q", "0")]
    assert refused(data) == {"a.jsonl:5": "output is empty"}


def test_alpaca_input_system_and_history(load, said):
    record = {"instruction": "Add", "input": "1 2", "output": "3", "system": "S", "history": [["Hi", "Hello"]]}
    data = load("a.jsonl", [record])
    assert said(data) == [("S", "Hi", "Hello", "Add\n\n1 2", "3")]
    assert data.rows[0].record == record


def test_dolly_context_joins_the_prompt_and_its_category_is_unused(load, said):
    data = load("a.jsonl", [{"instruction": "Q", "context": c, "response": "A", "category": "qa"} for c in ("C", "")])
    assert said(data) == [("Q\n\nC", "A"), ("Q", "A")]
    assert data.understood[0].endswith("prompt = instruction + context, response = response; unused columns: category")


def test_prompt_and_completion_may_be_message_lists(load):
    data = load("a.jsonl", [GOOD, {"prompt": [user("Hi")], "completion": [llm("Hello")]}])
    assert [row.as_json() for row in data.rows] == [chat(user("Hi"), llm("Hello"))] * 2


def test_text_parts_are_joined_and_images_refused_by_name(load, said, refused):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    image = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
    data = load("a.jsonl", [chat(user(content), llm("A")) for content in ("Q", parts, image)])
    assert said(data) == [("Q", "A"), ("one\ntwo", "A")]
    assert "'image_url' is not supported" in refused(data)["a.jsonl:3"]


def test_a_turn_of_weight_zero_stays_as_context(load, refused):
    turns = [user("2+2?"), llm("5", weight=0), user("No."), llm("4")]
    data = load("a.jsonl", [chat(*turns), chat(*turns[:3])])
    assert [row.messages for row in data.rows] == [turns]
    assert refused(data) == {"a.jsonl:2": "every answer has weight 0"}


def test_tool_arguments_keep_their_types_and_are_encoded_once(load):
    calls = [{"id": "c", "function": {"name": "book", "arguments": a}} for a in ('{"when":"noon"}', {"when": 12})]
    data = load("a.jsonl", [chat(user("Q"), llm(None, tool_calls=[call])) for call in calls])

    def arguments(messages):
        return messages[1]["tool_calls"][0]["function"]["arguments"]

    assert [arguments(row.messages) for row in data.rows] == [{"when": "noon"}, {"when": 12}]
    assert [arguments(row.as_json()["messages"]) for row in data.rows] == ['{"when": "noon"}', '{"when": 12}']
    again = load("b.jsonl", [row.as_json() for row in data.rows])
    assert [row.messages for row in again.rows] == [row.messages for row in data.rows]


def test_trailing_user_turns_are_trimmed_aloud_and_repeated_ones_kept(load, said, refused):
    data = load("a.jsonl", [chat(user("a"), user("b"), llm("c"), user("thanks")), chat(user("alone"))])
    assert said(data) == [("a", "b", "c")]
    assert data.understood[1:] == ["a.jsonl: conversations cut back to their last assistant turn: 1"]
    assert refused(data) == {"a.jsonl:2": "this is a prompt with no answer, for `tutelage grpo` or `tutelage ppo`"}


def test_a_lone_text_field_is_plain_text(load):
    (row,) = load("a.jsonl", [{"id": 1, "text": "Once"}]).rows
    assert (row.messages, row.as_json()) == ([], {"text": "Once"})


def test_a_text_that_lost_its_label_is_not_plain_text(load, said, refused):
    data = load("a.jsonl", [{"text": "Good", "label": 1}, {"text": "Bad"}])
    assert said(data) == [("Good", "1")]
    assert "no response" in refused(data)["a.jsonl:2"]


def test_a_log_is_gathered_by_conversation_and_put_in_order(load, said, refused):
    log = "Session ID,turn,Speaker,Message\n7,10,Agent,A\n8,1,user,R\n7,9,Customer,Q\n8,2,bot,B\n,1,user,lost\n"
    data = load("a.csv", log)
    assert said(data) == [("Q", "A"), ("R", "B")]
    assert [row.place for row in data.rows] == ["a.csv:2", "a.csv:3"]
    assert refused(data) == {"a.csv:6": "Session ID is empty"}
    assert "a.csv: conversations put in order by turn: 1" in data.understood


def test_a_log_needs_a_conversation_id(load):
    with pytest.raises(UserError, match="conversation_id"):
        load("a.jsonl", [user("Q"), llm("A")])
