"""Other tools' formats. Each record is a model-written miniature."""

import json
import re
import shlex
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.data.reader import read, rows_of
from tutelage.data.records import Source
from tutelage.data.stages import ANSWERS
from tutelage.errors import UserError

S, Q, A = ({"role": role, "content": text} for role, text in (("system", "S"), ("user", "Q"), ("assistant", "A")))
GEMINI_Q, GEMINI_A = {"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}
COMPLETION = {"object": "chat.completion", "choices": [{"finish_reason": "stop", "message": A | {"refusal": None}}]}
CLAUDE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A"}], "stop_reason": "end_turn"}
OUTPUT = [{"type": "reasoning"}, {"type": "message", **A, "content": [{"type": "output_text", "text": "A"}]}]
SAME_CONVERSATION = [
    {"system": [{"text": "S"}], "messages": [Q | {"content": [{"text": "Q"}]}, A | {"content": [{"text": "A"}]}]},
    {"system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}], "messages": [Q, A]},
    {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [GEMINI_Q, GEMINI_A]},
    {"system_instruction": "S", "contents": [{"parts": [{"text": "Q"}]}, GEMINI_A]},
    {"context": "S", "messages": [{"author": "user", "content": "Q"}, {"author": "assistant", "content": "A"}]},
    {"system": "S", "input_text": "Q", "output_text": "A"},
    {"messages": [S, Q | {"content": [{"type": "text", "value": "Q"}], "loss_weight": 0.0}, A]},
    {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]},
    {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
    {"request": {"model": "m", "messages": [S, Q]}, "response": COMPLETION},
    {"request": json.dumps({"messages": [S, Q]}), "response": json.dumps(COMPLETION)},
    {"request": {"messages": [S, Q]}, "response": "A"},
    {"messages": [S, Q], "response": COMPLETION},
    {"messages": [S, Q], **COMPLETION},
    {"system": "S", "prompt": "Q", "response": COMPLETION},
    {"custom_id": "1", "body": {"messages": [S, Q]}, "response": {"status_code": 200, "body": COMPLETION}},
    {"params": {"system": "S", "messages": [Q]}, "result": {"type": "succeeded", "message": CLAUDE}},
    {
        "request": {"model": "m", "instructions": "S", "input": "Q"},
        "response": {"object": "response", "output": OUTPUT},
    },
    {
        "request": {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [GEMINI_Q]},
        "response": {"candidates": [{"content": GEMINI_A, "finishReason": "STOP"}]},
    },
    {"text": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"},
    {"text": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s>"},
    {"text": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]A</s>"},
    {
        "text": "<|begin_of_text|>"
        + "".join(f"<|start_header_id|>{m['role']}<|end_header_id|>\n\n{m['content']}<|eot_id|>" for m in (S, Q, A))
    },
    {"text": "".join(f"<|start_of_role|>{m['role']}<|end_of_role|>{m['content']}<|end_of_text|>" for m in (S, Q, A))},
    {
        "text": "<BOS_TOKEN>"
        + "".join(
            f"<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>{text}<|END_OF_TURN_TOKEN|>"
            for role, text in [("SYSTEM", "S"), ("USER", "Q"), ("CHATBOT", "A")]
        )
    },
    {"system": "S", "Definition": ["Q"], "Instances": [{"input": "", "output": ["A", "B"]}]},
    {"system": json.dumps([{"text": "S"}]), "prompt": "Q", "response": repr(COMPLETION)},
    {"system": "S", "Query": "Q", "Answer": {"text": "A", "answer_start": 0}},
    {"system": "S", "question": "Q", "answers": json.dumps([{"text": "A", "answer_start": 0}])},
    {
        "system": "S",
        "question": "Q",
        "answers": "{'text': array(['A'], dtype=object), 'answer_start': array([0], dtype=int32)}",
    },
    {"text": "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\nA</s>\n"},
    {"text": "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜>A<｜end▁of▁sentence｜>"},
    {"text": "### System: S### Human: Q### Assistant: A"},
    {"system": "S", "prompt": "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n", "output": "A<eos>"},
    {"system": "S", "prompt": "Below is an instruction.\n\n### Instruction:\nQ\n\n### Response:\n", "output": "A"},
    {"system": "S", "prompt": "Q\n\n###\n\n", "completion": "A END"},
    {"system": "S", "question": "Q", "answers": {"text": ["A", "B"], "answer_start": [0, 2]}},
]


def suggested(error):
    """The last `--columns` in a message."""
    return shlex.split(re.findall(r"--columns (\S+)", str(error.value))[-1])[0]


@pytest.mark.parametrize("record", SAME_CONVERSATION, ids=lambda record: str(record)[:70])
@pytest.mark.parametrize("copies", [1, 2])
def test_every_format_gives_the_same_conversation(load, record, copies):
    assert [row.messages for row in load("a.jsonl", [record] * copies, stage="sft").rows] == [[S, Q, A]] * copies
    row = load("a.jsonl", [record] * copies, stage="grpo").rows[0]
    assert (row.messages, row.expected, row.record) == ([S, Q], "A", record)


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [("loss", False, True), ("train", False, True), ("mask", True, False), ("loss_weight", 0.0, 1.0), ("weight", 0, 1)],
)
def test_every_spelling_of_an_untrained_turn(load, name, off, on):
    [row] = load("a.jsonl", [{"messages": [Q | {name: off}, A | {name: off}, Q, A | {name: on}]}]).rows
    assert row.messages == [Q, A | {"weight": 0}, Q, A | {"weight": 1}]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [Q, A | {"mask": 1}]}, "hides a turn in some tools"),
        ({"messages": [Q, A | {"loss_weight": 0.5}]}, "loss_weight must be 0 or 1"),
        ({"messages": [Q, A | {"train_detail": [{"end_offset": 3}]}]}, "'train_detail' may say what is trained"),
        ({"messages": [Q, A | {"content": [{"text": "A", "train": False}]}]}, "'train' may say"),
        ({"messages": [Q, A | {"is_target": False}]}, "'is_target' may say"),
        ({"messages": [Q, A | {"metadata": {"loss": False}}]}, "'metadata' may say"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {}}]}, GEMINI_A]}, "'fileData' is not supported"),
        ({"messages": [Q | {"content": "<image>Q"}, A], "images": ["a.png"]}, "'image' is not supported"),
        ({"request": {"messages": [Q, A, Q]}, "response": {"error": "busy"}}, "may have failed"),
        ({"messages": [Q], "choices": [{"message": A, "finish_reason": "content_filter"}]}, "content filter"),
        ({"custom_id": "1", "response": {"status_code": 200, "body": COMPLETION}}, "input file"),
        ({"question": "Q", "context": "C", "answers": {"text": [], "answer_start": []}}, "answers is empty"),
        ({"text": "<|im_start|>user\nQ<|im_end|><|im_start|>assistant\n<|python_tag|>f()"}, "python_tag"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_understood_is_refused_by_name(load, record, reason):
    with pytest.raises(UserError, match=reason):
        load("a.jsonl", [record], stage="sft")


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        ({"prompt": "Q", "response": {"data": [A]}}, json.dumps({"data": [A]})),
        ({"prompt": {"turns": [Q]}, "response": "A"}, "A"),
        ({"system": {"persona": "S"}, "messages": [Q, A]}, "A"),
        ({"text": "<|ask|>Q<|tell|>A"}, "<|ask|>Q<|tell|>A"),
        ({"prompt": "Q", "completion": ["red", "blue"]}, '["red", "blue"]'),
        ({"prompt": [Q], "reward_model": {"ground_truth": "42"}, "extra_info": {"index": 3}}, "42"),
        ({"messages": [Q], "solution": "A", "id": 3}, "A"),
        ({"messages": [Q, A], "label": False}, "A"),
        ({"messages": [Q, A], "loss_mask": [0, 1]}, "A"),
        ({"prompt": "Q", "response": {"error": {"message": "Busy"}}}, '{"error": {"message": "Busy"}}'),
        ({"prompt": "Q", "response": '{"object": "chat.completion"}'}, '{"object": "chat.completion"}'),
        ({"question": "Q", "answer_a": "Yes", "answer_b": "No", "answer": "b"}, "b"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_guess_is_refused_and_the_suggested_columns_work(load, record, trained):
    with pytest.raises(UserError) as error:
        load("a.jsonl", [record], stage="sft")
    [row] = load("a.jsonl", [record], stage="sft", columns=suggested(error)).rows
    assert (row.text or row.messages[-1]["content"]) == trained


@pytest.mark.parametrize(
    "output",
    [
        {"choices": [{"text": "a"}, {"text": "b"}]},
        [{"text": "Oslo", "type": "city"}],
        {"text": "1871", "answer_start": 3},
        {"messages": [Q, A]},
        {"name": "Ada", "role": "engineer"},
    ],
    ids=str,
)
def test_a_structured_answer_is_trained_as_json_and_announced(load, said, output):
    data = load("a.jsonl", [{"instruction": "Q", "output": output}])
    assert said(data) == [("Q", json.dumps(output))]
    assert data.understood[1:] == ["a.jsonl: values of output used as JSON text: 1"]


def test_columns_that_a_log_also_has_do_not_make_a_row_a_log(load, said):
    records = [
        {"model": "m", "instruction": "I", "input": "Q", "output": "A", "tags": []},
        {"instruction": "I", "input": {"messages": [Q]}, "output": "A"},
        {"messages": [Q, A, Q], "result": "solved"},
    ]
    context = json.dumps({"messages": [Q]})
    assert said(load("a.jsonl", records)) == [("I\n\nQ", "A"), (f"I\n\n{context}", "A"), ("Q", "A")]


def test_an_unused_key_of_a_message_is_announced(load):
    data = load("a.jsonl", [{"messages": [Q, A | {"mood": "calm", "annotations": []}]}])
    assert data.understood[1:] == ["a.jsonl: unused key in messages, 'mood': 1"]


SCHEMA = {"type": "object"}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (
            {"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}},
            {"type": "tool_result", "tool_use_id": "1", "content": '{"ok": true}'},
            {"tools": [{"name": "f", "input_schema": SCHEMA}]},
        ),
        (
            {"toolUse": {"toolUseId": "1", "name": "f", "input": {"n": 1}}},
            {"toolResult": {"toolUseId": "1", "content": [{"json": {"ok": True}}]}},
            {"toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}}]}},
        ),
        (
            {"functionCall": {"name": "f", "args": {"n": 1}}},
            {"functionResponse": {"name": "f", "response": {"ok": True}}},
            {"tools": [{"functionDeclarations": [{"name": "f", "parameters": SCHEMA}]}]},
        ),
    ],
    ids=["anthropic", "bedrock", "gemini"],
)
def test_vendors_calls_results_and_tools(load, call, result, tools):
    [row] = load("a.jsonl", [{"messages": [Q, A | {"content": [call]}, Q | {"content": [result]}, A], **tools}]).rows
    assert [(m["role"], m["content"]) for m in row.messages[1:3]] == [("assistant", ""), ("tool", '{"ok": true}')]
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"n": 1}}
    assert row.tools == [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def test_a_batch_is_joined_across_its_two_files(tmp_path, said):
    cut = {"choices": [{"finish_reason": "length", "message": A | {"content": "B"}}]}
    files = {
        "in.jsonl": [{"custom_id": text, "body": {"messages": [Q | {"content": text}]}} for text in "QR"],
        "out.jsonl": [
            {"custom_id": text, "response": {"status_code": 200, "body": body}}
            for text, body in (("R", cut), ("Q", COMPLETION))
        ],
    }
    for name, records in files.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    data = read([tmp_path / name for name in files], ANSWERS)
    assert said(data) == [("Q", "A"), ("R", "B")]
    assert [row.unfinished for row in data.rows] == [set(), {"B"}]


def test_end_markers_go_but_an_answer_about_one_keeps_it(load, said):
    answers = ["Yes.<|endoftext|>", "No. </s>\n", "It is <|im_end|>", "Was <s>5</s>", "<eos>", "THE END", "Hi", "Ho"]
    data = load(
        "a.jsonl",
        [{"prompt": "Q", "completion": answer} for answer in answers] * 2 + [{"prompt": "Q", "completion": "x"}] * 5,
    )
    assert [answer for _, answer in said(data)[:8]] == ["Yes.", "No.", *answers[2:]]
    assert "a.jsonl: end markers removed, '</s>': 2" in data.understood


def test_an_unknown_token_is_an_end_marker_if_the_file_shares_it_and_is_announced_otherwise(load, said):
    data = load("a.jsonl", [{"prompt": "Q", "output": text} for text in ("A<|done|>", "B <|done|>", "C<|sep|>D")])
    assert said(data) == [("Q", "A"), ("Q", "B"), ("Q", "C<|sep|>D")]
    assert "a.jsonl: special tokens kept as text, '<|sep|>': 1" in data.understood


def test_a_transcript_that_a_prompt_quotes_stays_text_and_so_does_pretraining_text(load, said):
    quoted = "USER: Hi\nASSISTANT: Hello\nUSER: Bye"
    assert said(load("a.jsonl", [{"text": quoted, "label": "polite"}])) == [(quoted, "polite")]
    assert load("a.jsonl", [{"text": quoted}], stage="pretrain").rows[0].text == quoted


def test_nested_questions_and_instances_give_a_row_each(load, said):
    qas = [{"question": q, "answers": [{"text": a, "answer_start": 0}]} for q, a in ("QA", "RB")]
    squad = {"version": "1", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": qas}]}]}
    cmrc = [{"context_text": "C", "qas": [{"query_text": q, "answers": [a, "x"]} for q, a in ("QA", "RB")]}]
    for whole in squad, cmrc:
        assert said(load("a.json", json.dumps(whole))) == [("Q\n\nC", "A"), ("R\n\nC", "B")]
    data = load("a.json", json.dumps(squad), columns="prompt=context+question,response=answers")
    assert said(data) == [("C\n\nQ", "A"), ("C\n\nR", "B")]
    task = {"instruction": "I", "instances": [{"input": "Q", "output": "A"}, {"input": "", "output": "B"}]}
    assert said(load("a.jsonl", [task])) == [("I\n\nQ", "A"), ("I", "B")]


def test_a_reply_tree_gives_its_best_path_or_its_rankings(load, said):
    def node(text, rank, *replies, **extra):
        role = "prompter" if text in "QR" else "assistant"
        return {"message_id": text, "role": role, "text": text, "rank": rank, "replies": list(replies), **extra}

    def flat(message, parent=None):
        yield {name: value for name, value in message.items() if name != "replies"} | {"parent_id": parent}
        for reply in message["replies"]:
            yield from flat(reply, message["message_id"])

    best = node("A", 1, node("R", None, node("D", 1), node("C", 0)))
    root = node("Q", None, node("unranked", None), node("B", 2), best, node("spam", 0, deleted=True))
    for records in [{"prompt": root}], list(flat(root)):
        assert said(load("a.jsonl", records, stage="sft")) == [("Q", "A", "R", "C")]
        data = load("a.jsonl", records, stage="dpo")
        assert (said(data), [row.ranked for row in data.rows]) == ([("Q",), ("Q", "A", "R")], [("A", "B"), ("C", "D")])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [Q, A], "rejected_response": "B"},
        {"messages": [Q, A], "rejected_messages": [Q, A | {"content": "B"}]},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, A | {"content": "B"}]},
    ],
)
def test_other_tools_preference_pairs(load, record):
    [row] = load("a.jsonl", [record], stage="dpo").rows
    assert (row.messages, row.ranked) == ([Q], ("A", "B"))


def test_dotted_names_reach_nested_values(load, said):
    record = {"prompt": [Q], "reward_model": {"ground_truth": "42"}, "info": {"notes": ["N"]}}
    assert load("a.jsonl", [record], stage="grpo").rows[0].expected == "42"
    assert load("a.jsonl", [record], stage="grpo", columns="response=info.notes.0").rows[0].expected == "N"
    log = {"request": {"messages": [Q]}, "response": COMPLETION}
    assert said(load("a.jsonl", [log], columns="prompt=request.messages,response=response.object")) == [
        ("Q", "chat.completion")
    ]


@pytest.mark.parametrize("tags", [[["red"], ["red", "bike"], []], [["red", "sale"], ["red", "bike"]]])
@pytest.mark.parametrize("stage", [None, "sft"])
def test_each_list_of_tags_is_one_answer(load, said, tags, stage):
    data = load("a.jsonl", [{"prompt": "Q", "completion": each} for each in tags], stage=stage)
    assert said(data) == [("Q", json.dumps(each)) for each in tags]


def test_numbers_stay_as_written(load, said):
    written = ["12.50", "1.10", "1e3", '{"price": 12.50}']
    data = load("a.jsonl", "".join(f'{{"prompt": "Q", "completion": {text}}}\n' for text in written))
    assert said(data) == [("Q", text) for text in written]
    assert str(price := deepcopy(data.rows[0].record)["completion"]) == "12.50" and price == 12.5


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(SAME_CONVERSATION), st.sampled_from([None, 3, "", [], {}, [[]], [None], {"a": 1}]), st.data())
def test_a_damaged_record_is_read_or_refused(record, damage, data):
    holder = record = deepcopy(record)
    while True:
        at = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[at], dict | list) and holder[at] and data.draw(st.integers(0, 3))):
            break
        holder = holder[at]
    holder[at] = damage
    source = Source("a", records=[("a:1", record)])
    try:
        rows, _ = rows_of(source, {}, ANSWERS)
    except UserError:
        return
    assert len(rows) + len(source.unusable) == 1
