"""A model that thinks, through the stages and the commands."""

import json

import pytest
from dialects import model_of, scripted
from tiny import chat, write_rows

import tutelage
from tutelage.cli.terminal import converse
from tutelage.data.examples import encode_rows
from tutelage.data.reader import read
from tutelage.engine.clients import Answer, EndpointClient
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate

COLOURS = "red", "green", "blue", "black"
QUICK = {"steps": 1, "eval_rows": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="module")
def reasoned(tmp_path_factory):
    rows = [
        {"prompt": f"Order {number}: paint it {colour}", "reasoning": f"They said {colour}.", "completion": colour}
        for number in range(20)
        for colour in COLOURS
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "reasoned.jsonl", rows)


@pytest.fixture(scope="module")
def tuned(model, reasoned, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "tuned"
    return tutelage.sft(reasoned, model=model, out=out, full=True, steps=70, lr=3e-3, eval_rows=4, max_length=128)


def thinks(folder):
    return load_encoder(locate(folder)).thinks


def turn(text, thought):
    return {"role": "assistant", "content": text, "reasoning_content": thought}


def test_a_model_learns_to_think_and_is_judged_on_its_answer(tuned, capsys):
    assert tuned.verdict.exact.model.value == 1
    llm, question = tutelage.load(tuned.out, quant="none"), "Order 3: paint it blue"
    assert llm.message(question, temperature=0) == turn("blue", "They said blue.")
    assert llm.chat(question, temperature=0) == "blue"
    assert "reasoning_content" not in llm.message(question, thinking=False, max_tokens=20)
    capsys.readouterr()
    converse(llm, question, None, None, temperature=0)
    assert tuple(capsys.readouterr()) == ("blue\n", "They said blue.\n\n")


def test_answers_are_written_beside_their_thoughts(tuned, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "Order 3: paint it red"}])
    on, off = (
        json.loads(
            tutelage.answer(tuned.out, data, out=tmp_path / f"{mode}.jsonl", thinking=mode, max_tokens=30).read_text()
        )
        for mode in (None, "off")
    )
    assert (on["model_answer"], on["model_reasoning"]) == ("red", "They said red.")
    assert "model_reasoning" not in off


def test_a_reward_sees_the_answer_alone(tuned, reasoned, tmp_path):
    seen = []

    def reward(completion, row):
        seen.append(completion)
        return len(completion)

    options = {"reward": reward, "temperature": 0.1, "max_length": 128, "rollouts": "exact", "group_size": 2}
    assert thinks(tutelage.grpo(reasoned, model=tuned.out, out=tmp_path / "rl", **options, **QUICK).out)
    assert seen and set(seen) <= set(COLOURS)


def test_a_student_learns_its_teachers_thoughts_if_it_is_to_think(tuned, model, tmp_path):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"Order 3: paint it {colour}"} for colour in COLOURS])
    tutelage.distill(data, model=model, teacher=str(tuned.out), out=tmp_path / "out", thinking="on", **QUICK)
    assert '"red", "stop", "They said red."' in (tmp_path / "out.private/teacher/answers.jsonl").read_text()


def test_the_rows_decide_unless_the_flag_does(model, reasoned, colours, tiny, tmp_path, capsys):
    for number, (data, asked, expected) in enumerate(
        [(colours, None, False), (colours, True, True), (reasoned, "off", False)]
    ):
        assert (
            thinks(tutelage.sft(data, model=model, out=tmp_path / str(number), thinking=asked, **QUICK).out) == expected
        )
    assert "80 of 80 rows have thoughts, which are left out" in capsys.readouterr().err
    assert "[[<think>\nThey said red.\n</think>\n\nred<|im_end|>]]" in str(tutelage.inspect(reasoned, model=str(model)))
    assert "[[red<|im_end|>]]" in str(tutelage.inspect(reasoned, model=str(tiny())))
    assert "cannot think" in capsys.readouterr().err
    with pytest.raises(tutelage.UserError, match="can think"):
        tutelage.sft(reasoned, model=tiny(), out=tmp_path / "no", thinking="on")


def test_a_conversations_turns_stay_in_one_step_and_are_cut_one_by_one(model, tmp_path):
    messages = [
        *chat("One?"),
        turn("A", "Hm."),
        *chat("Two?"),
        turn("B", "Hm."),
        *chat("Three? " * 99),
        turn("C", "Hm."),
    ]
    data = write_rows(tmp_path / "in.jsonl", [{"messages": messages}, {"messages": messages[2:4]}])
    encoded = encode_rows(read([data]).rows, load_encoder(locate(model)), 100)
    assert (encoded.groups(), len(encoded.cut), encoded.unusable) == ([[0, 1], [2]], 1, [])
    assert tutelage.sft(data, model=model, out=tmp_path / "out", augment=True, max_length=100, **QUICK)


def test_thoughts_survive_being_written_as_json_and_are_trained_in_a_ranking(model, tmp_path):
    answers = [[turn(text, f"Say {text}")] for text in "ABC"]
    parts = [{"type": "thinking", "thinking": "Say A"}, {"type": "text", "text": "A"}]
    rows = [
        {"prompt": "Q", "chosen": answers[0], "rejected": answers[1]},
        {"prompt": "Q", "ranked": answers},
        {"messages": [*chat("Q"), {"role": "assistant", "content": "A", "reasoning": "Say A"}], "label": True},
        {"messages": [*chat("Q"), {"role": "assistant", "content": parts}]},
    ]
    first = read([write_rows(tmp_path / "a.jsonl", rows)]).rows
    again = read([write_rows(tmp_path / "b.jsonl", [row.as_json() for row in first])]).rows
    assert [row.thought(answer) for row in again for answer in row.answers] == [f"Say {text}" for text in "ABABCAA"]
    encoder = load_encoder(locate(model))
    trained = [encoder.tokenizer.decode(e.tokens[e.targets[0] :]) for e in encode_rows(again[:1], encoder, 99).examples]
    assert trained == [f"<think>\nSay {text}\n</think>\n\n{text}<|im_end|>" for text in "AB"]


def test_a_judge_that_thinks_gets_room_to_and_is_read_by_its_answer(tuned, model, reasoned, monkeypatch):
    def answer(self, cases, limit, *_):
        for case in cases:
            letter = "B" if "<answer A>\nwrong" in case.messages[0]["content"] else "A"
            yield Answer("<think>A or B?" + f"</think>{letter}" * (limit > 16), "stop")

    monkeypatch.setattr(EndpointClient, "answer", answer)
    tokenizer = load_encoder(locate(model)).tokenizer
    texts = ["<think>right</think>wrong<|im_end|>"] * 4 + ["<think>wrong</think>right<|im_end|>"] * 4  # baseline first
    monkeypatch.setattr("tutelage.engine.generate.Sampler", scripted(tokenizer, *texts))
    options = {"judge": "http://127.0.0.1:9/v1", "judge_model": "judge", "max_rows": 4, "quant": "none"}
    assert tutelage.evaluate(tuned.out, reasoned, against=str(model), **options).judged.model.value == 1
