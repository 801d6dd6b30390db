"""How `sft` makes a small set go further: recombined rows, more weight on the deciding tokens, and a probe."""

import json
import random
import signal

import pytest
import torch
from safetensors.torch import load_file
from tiny import chat, write_rows
from transformers import AutoModel

import tutelage
from tutelage.batch import Example, pack
from tutelage.data.question_spans import MarkedExample, QuestionMarker, Span
from tutelage.data.recombine import Recombiner
from tutelage.data.rows import Row
from tutelage.formats.hf_model import load_model
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.general_rows import exchange, small_talk
from tutelage.methods.reply_loss import DECIDING_WEIGHT, PROBE_SCALE, _directions, reply_loss
from tutelage.train.logprobs import target_logprobs

OPEN = "when do you open", "what are your hours today"
RIDE = "how to start riding", "unlock a bike please"


def test_a_recombined_question_has_only_words_of_questions_with_its_answer():
    alone, long = "only one of these", "word " * 80
    rows = [exchange(text, answer) for answer, texts in [("A", OPEN), ("B", RIDE), ("C", [alone])] for text in texts]
    recombine, generator = Recombiner(rows), random.Random(0)
    made = [recombine(chat(OPEN[0], "A"), generator) for _ in range(50)]
    assert {answer["content"] for _, answer in made} == {"A"}
    assert {word for question, _ in made for word in question["content"].split()} == set(" ".join(OPEN).split())
    assert len({question["content"] for question, _ in made}) > 20
    for kept in chat(alone, "C"), chat(long, "A"), chat("你们几点开门", "A"), chat(*OPEN, OPEN[0], "A"):
        assert recombine(kept, generator) is kept


@pytest.mark.parametrize("style", [{"ensure_ascii": False}, {"separators": (",", ":")}, {"indent": 2}], ids=str)
def test_a_recombined_record_has_its_questions_values_and_is_written_in_the_same_style(style):
    def row(name, city, mood):
        record = {"name": name, "city": city, "mood": mood, "age": None, "list": ["x"]}
        return exchange(f"{name} is {mood}ly off to {city}.", json.dumps(record, **style))

    glad = [("Zoë", "name"), ('Al "B" Ré', "Köln"), ("1", "São Paulo")]
    rows = [*(row(*own, "glad") for own in glad), row("Sue", "Rome", "sad")]
    recombine, generator, seen = Recombiner(rows), random.Random(0), set()
    for original in rows[:3] * 30:
        made = recombine(original.messages, generator)
        record = json.loads(made[1]["content"])
        assert made == row(record["name"], record["city"], "glad").messages
        seen.add((record["name"], record["city"]))
    assert {(name, city) for name, _ in glad for _, city in glad} <= seen
    assert not any("Sue" in name or "Rome" in city for name, city in seen)  # a mood might follow from them


def test_a_call_trades_only_the_arguments_that_stand_once_in_its_question():
    def call(question, name="go", **arguments):
        calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
        return [{"role": "user", "content": question}, {"role": "assistant", "content": "", "tool_calls": calls}]

    kept = call("Oslo, yes Oslo", to="Oslo"), call("To New York", to="New York", near="York"), call("stop it all now")
    given = [call("To Rome", to="Rome"), call("Fly to Nice", to="Nice"), call("To Bonn", "fly", to="Bonn"), *kept]
    recombine = Recombiner([Row("a row", messages, None, None, {}) for messages in given])
    made = [recombine(given[0], random.Random(seed)) for seed in range(20)]
    assert {str(each) for each in made} == {str(call(f"To {city}", to=city)) for city in ("Rome", "Nice")}
    assert all(recombine(each, random.Random(0)) is each for each in kept)


@torch.no_grad()
def test_the_tokens_that_choose_a_reply_weigh_more_in_training_only(tiny):
    replies = [Example([9, *reply], [1, 2, 3, 4]) for reply in ([5, 6, 7, 2], [5, 6, 8, 2], [4, 6, 7, 2])]
    two_turns = Example([9, 3, 6, 7, 9, 5, 6, 8, 2], [1, 2, 3, 5, 6, 7, 8])  # a general answer, and then a reply
    model, batch, loss = load_model(locate(tiny())), pack([two_turns]), reply_loss(replies, 0)
    logprobs, more = target_logprobs(model, batch), DECIDING_WEIGHT
    assert loss(model.train(), batch)[0] == pytest.approx(-logprobs @ torch.tensor([more, 1, 1, more, 1, more, 1]))
    assert loss(model.eval(), batch)[0] == pytest.approx(-logprobs.sum())


def marked_texts(model, rows, messages):
    encoder = load_encoder(locate(model))
    marker = QuestionMarker(rows, encoder.tokenizer)
    example, names = marker(encoder.example(messages), messages), list(marker.classes)
    assert (example.tokens, example.targets) == (encoder.example(messages).tokens, encoder.example(messages).targets)
    spans = sorted(example.spans)
    return [
        (encoder.tokenizer.decode(example.tokens[start:stop]).strip(), names[label]) for start, stop, label in spans
    ]


def test_each_question_with_a_known_answer_is_marked_with_it(tiny):
    rows = [exchange(OPEN[0], "At nine"), exchange(RIDE[0], "Scan it")]
    turns = chat("几点开门?", "At nine", "Hi", "Hello", "open", "Scan it", "open", "At nine", "what", "At nine")
    turns[-3]["weight"] = 0
    messages = [{"role": "system", "content": "You know what is open."}, *turns]
    expected = [("几点开门?", "At nine"), ("open", "Scan it"), ("what", "At nine")]
    assert marked_texts(tiny(), rows, messages) == expected


@torch.no_grad()
def test_the_probe_reads_the_mean_state_of_each_span_where_rows_share_a_prefix(tiny):
    rows = [[9, 8, 7, 6, 5, 4, 3, 2], [9, 8, 7, 6, 5, 11, 12, 13, 2]]
    spans = [[Span(1, 6, 2)], [Span(0, 2, 1), Span(4, 7, 0)]]
    examples = [MarkedExample(row, [len(row) - 1], spans=own) for row, own in zip(rows, spans, strict=True)]
    model, batch = load_model(locate(tiny())).train(), pack(examples)
    oracle, expected = AutoModel.from_pretrained(tiny(), dtype=torch.float32), -target_logprobs(model, batch).sum()
    for row, own in zip(rows, spans, strict=True):
        states = oracle(torch.tensor([row])).last_hidden_state[0]
        directions = _directions(3, states.shape[1], states.device)
        for start, stop, label in own:
            cosines = torch.cosine_similarity(states[start:stop, None], directions, dim=2).mean(0)
            expected -= (PROBE_SCALE * cosines).log_softmax(0)[label]
    assert reply_loss([], 3)(model, batch) == (pytest.approx(DECIDING_WEIGHT * expected.item(), rel=1e-4), 2)


def test_small_talk_gives_way_to_the_rows_own():
    def replies(*rows):
        return {row.messages[0]["content"]: row.messages[1]["content"] for row in small_talk(rows, 100, 0)}

    assert replies(exchange("Hi, when do you open? Thanks", "At nine"))["Thanks!"] == "You're welcome!"
    assert set(replies(exchange("THANK YOU.", "Ride on")).values()) == {"Hello! How can I help?", "Goodbye!"}


@pytest.fixture
def sft(tiny, tmp_path):
    rows = [{"prompt": f"Please paint dock {n} {c}", "completion": c} for n in range(6) for c in ("red", "blue")]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    return lambda out, **options: tutelage.sft(
        data, model=tiny(), out=tmp_path / out, batch_size=12, eval_rows=0, **options
    )


def weights(result):
    return torch.cat([each.flatten() for _, each in sorted(load_file(result.out / "model.safetensors").items())])


def test_a_run_with_recombined_rows_resumes_to_the_same_weights(sft, during_step):
    options = {"steps": 4, "recombine": 0.5}
    unbroken, plain = sft("whole", **options), sft("plain", steps=4)
    during_step(2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sft("broken", **options)
    assert torch.equal(weights(sft("broken", resume=True, **options)), weights(unbroken))
    assert not torch.equal(weights(plain), weights(unbroken))
