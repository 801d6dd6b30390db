import csv
import math
import random
import re

import pytest
from serving import running
from tiny import chat, make_tokenizer, their_logits, theirs, write_rows

import tutelage
from tutelage.data.reader import read
from tutelage.data.stages import PROMPTS
from tutelage.engine.clients import Answer, EndpointClient, LocalClient
from tutelage.evals.judge import _case

WORDS = ["red", "a blue bike", "the dock", "tomorrow", "猫", "no"]
QUESTIONS = [(f"Which is number {n}?", random.Random(n).sample(WORDS, 4), n % 4) for n in range(40)]


def logprobs_of(model, opening, ending):
    start, tokens = (make_tokenizer().encode(text) for text in (opening, opening + ending))
    return their_logits(model, tokens).log_softmax(-1)[range(len(start) - 1, len(tokens) - 1), tokens[len(start) :]]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path


FORMS = {
    "gold": lambda text, choices, right: {"query": f"Question: {text}", "choices": choices, "gold": right},
    "from one": lambda text, choices, right: {"question": text, "options": choices, "answer": right + 1},
    "text": lambda text, choices, right: {"question": text, "choices": choices, "answer": choices[right]},
    "labels": lambda text, choices, right: {
        "question": text,
        "choices": {"text": choices, "label": list("1234")},
        "answerKey": "1234"[right],
    },
    "columns": lambda text, choices, right: {
        "Question": text,
        **dict(zip("ABCD", choices, strict=True)),
        "Answer": "abcd"[right],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_multiple_choice_is_scored_as_on_transformers(tiny, tmp_path, form):
    rows, model, hits = [FORMS[form](*question) for question in QUESTIONS], theirs(tiny()), []
    picks = []
    path = write_csv(tmp_path / "quiz.csv", rows) if form == "columns" else write_rows(tmp_path / "quiz.jsonl", rows)
    for text, choices, right in QUESTIONS:
        totals = [logprobs_of(model, f"Question: {text}\nAnswer:", f" {choice}").sum().item() for choice in choices]
        by_length = [total / len(choice) for total, choice in zip(totals, choices, strict=True)]
        hits.append([scores[right] == max(scores) for scores in (totals, by_length)])
        picks.append((choices[right], choices[totals.index(max(totals))]))
    verdict = tutelage.evaluate(tiny(), path, quant="none")
    assert [verdict.choice.model.value, verdict.choice_by_length.model.value] == [
        sum(own) / 40 for own in zip(*hits, strict=True)
    ]
    assert [(sample.expected, sample.answer) for sample in verdict.samples] == picks[:8]
    assert verdict.choice.model.low < verdict.choice.model.value < verdict.choice.model.high


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_last_word_counts_only_if_all_of_it_is_greedy(tmp_path, quant):
    rows = [("I live in San", "Franciscozzle"), ("one, two, three,", "four"), ("one, two, three,", "nine")]
    given = write_rows(tmp_path / "given.jsonl", [{"context": text, "continuation": word} for text, word in rows])
    plain = write_rows(tmp_path / "plain.jsonl", [{"text": f"{text} {word}"} for text, word in rows])
    for path, task in (given, "auto"), (plain, "last-word"):
        verdict = tutelage.evaluate("openai-community/gpt2", path, quant=quant, task=task)
        assert [sample.answer == sample.expected for sample in verdict.samples] == [False, True, False]
        assert verdict.last_word.model.value == 1 / 3


def test_perplexity_is_that_of_transformers(tiny, tmp_path):
    texts, model = [text for text, _, _ in QUESTIONS], theirs(tiny())
    logprobs = [value for text in texts for value in logprobs_of(model, "", text)[1:].tolist()]
    verdict = tutelage.evaluate(
        tiny(), write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts]), quant="none"
    )
    assert verdict.perplexity.model.value == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-4)


def test_a_final_number_is_taken_from_the_answer_and_shots_go_to_the_other_model(tiny, tmp_path, monkeypatch):
    def answer(_, rows, *settings):
        for row in rows:
            number, helped = int(re.findall(r"\d+", row.prompt[-1]["content"])[0]), len(row.prompt) == 5
            yield Answer(f"It is 3 times {number}, so {3000 * number + (number % 2 and not helped):,}.", "stop")

    monkeypatch.setattr(LocalClient, "answer", answer)
    path = write_rows(
        tmp_path / "sums.jsonl", [{"question": f"Triple {n}k.", "answer": f"3*{n}\n#### {3000 * n}"} for n in range(40)]
    )
    assert tutelage.evaluate(tiny(), path).number.model.value == 0.5
    verdict = tutelage.evaluate(tiny(), path, against=str(tiny()), shots=2)
    assert (verdict.number.against.value, verdict.rows, verdict.outcome) == (1, 38, "worse")
    assert verdict.against.endswith("with 2 examples")


def test_shots_change_the_other_models_loss_on_the_same_answers(tiny, colours, tmp_path):
    shot = write_rows(tmp_path / "shot.jsonl", [{"messages": chat("Paint it pink", "pink")}])
    row = write_rows(tmp_path / "row.jsonl", [{"messages": chat("Paint it red", "red")}])
    verdict = tutelage.evaluate(tiny(), row, against=str(tiny()), shots=1, shots_from=shot, quant="none")
    opening = make_tokenizer().apply_chat_template(
        chat("Paint it pink", "pink", "Paint it red"), add_generation_prompt=True, tokenize=False
    )
    assert verdict.loss.against.value == pytest.approx(
        -logprobs_of(theirs(tiny()), opening, "red<|im_end|>").mean().item(), abs=1e-4
    )


@pytest.mark.parametrize(("favourite", "rate"), [("llama", 1.0), ("qwen3", 0.0), ("nobody", 0.5)])
def test_a_judge_sees_both_orders(tiny, colours, monkeypatch, favourite, rate):
    def prefer(_, cases, *settings):
        for case in cases:
            yield Answer("**B**" if f"<answer B>\n{favourite}" in case.messages[0]["content"] else "A.", "stop")

    monkeypatch.setattr(LocalClient, "answer", lambda self, rows, *_: [Answer(self.name, "stop")] * len(rows))
    monkeypatch.setattr(EndpointClient, "answer", prefer)
    verdict = tutelage.evaluate(
        tiny(), colours, against=str(tiny("qwen3")), judge="http://127.0.0.1:1/v1", judge_model="judge"
    )
    assert (verdict.judged.model.value, verdict.outcome) == (
        rate,
        {1: "better", 0: "worse"}.get(rate, "not clearly different"),
    )


def test_a_local_judges_votes_are_its_log_odds_in_transformers(tiny, tmp_path, monkeypatch):
    judge = tiny(max_position_embeddings=1024)
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": text} for text, _, _ in QUESTIONS[:7]])
    rows, model = read([data], PROMPTS).rows, theirs(judge)
    ours, others = [choices[0] for _, choices, _ in QUESTIONS[:7]], [choices[1] for _, choices, _ in QUESTIONS[:7]]

    def margin(*case):
        prompt = make_tokenizer().apply_chat_template(_case(*case).messages, add_generation_prompt=True, tokenize=False)
        return (logprobs_of(model, prompt, "A") - logprobs_of(model, prompt, "B")).sum().item()

    def answer(client, *_):
        return [Answer(text, "stop") for text in (ours if client.name == tiny().name else others)]

    monkeypatch.setattr(LocalClient, "answer", answer)
    won = sum(margin(row, a, b) > margin(row, b, a) for row, a, b in zip(rows, ours, others, strict=True))
    verdict = tutelage.evaluate(tiny(), data, against=str(tiny("qwen3")), judge=str(judge), quant="none")
    assert verdict.judged.model.value == won / 7


def test_a_judge_behind_our_server_that_always_writes_a_gives_ties(tiny, colours, tmp_path):
    rows = [
        {"messages": [*_case(row, WORDS[n % 6], WORDS[n % 5]).messages, chat("", "A")[1]]}
        for n, row in enumerate(read([colours], PROMPTS).rows[:20])
    ]
    start = tiny(max_position_embeddings=1024)
    judge = tutelage.sft(
        write_rows(tmp_path / "cases.jsonl", rows),
        model=start,
        out=tmp_path / "judge",
        full=True,
        lr=3e-3,
        steps=15,
        eval_rows=0,
    ).out
    models, settings = [tiny(), tiny("qwen3")], {"max_rows": 12, "max_tokens": 8}
    with running(judge, workspace=tmp_path / "workspace") as server:
        remote = tutelage.evaluate(models[0], colours, against=str(models[1]), judge=f"{server.url}/v1", **settings)
    assert (remote.rows, remote.judged.model.value) == (12, 0.5)
    assert "gave no verdict on 0." in remote.reason and "both orders on 0 " not in remote.reason


def test_a_number_is_read_one_way_in_the_whole_file_or_refused(tiny, tmp_path):
    def rights(*answers):
        rows = [{"question": f"Q{n}", "A": "2", "B": "7", "C": "0", "answer": said} for n, said in enumerate(answers)]
        return [sample.expected for sample in tutelage.evaluate(tiny(), write_csv(tmp_path / "quiz.csv", rows)).samples]

    assert (rights(2, 7), rights(2, 1, 0), rights(2, 3)) == (["2", "7"], ["0", "7", "2"], ["7", "0"])
    with pytest.raises(tutelage.UserError, match="from 0 or from 1"):
        rights(1, 2)
