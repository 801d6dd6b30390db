"""How well `sft` learns each kind of task with no tuning flags, asked through the API with no temperature given."""

import csv
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from common import server
from openai import OpenAI
from public_data import read, write

import tutelage

DECLINE = "Sorry, I can only help with travel."
Ask = Callable[..., list[Any]]


def _said(*texts: str) -> list[dict]:
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@contextmanager
def _tuned(name: str, rows: list[dict], model: str, scratch: Path, **settings: Any) -> Iterator[Ask]:
    """Tune and serve. The function that is given answers conversations."""
    data, began = write(scratch / f"{name}.jsonl", rows), time.perf_counter()
    result = tutelage.sft(data, model=model, out=scratch / name, overwrite=True, **settings)
    print(f"\n## {name}\n\n{result.verdict}\n\nThe run took {(time.perf_counter() - began) / 60:.1f} minutes.")

    def ask(conversations: Sequence[list[dict]], **fields: Any) -> list[Any]:
        def one(messages: Any) -> Any:
            reply = client.chat.completions.create(model="gpt-4", messages=messages, max_tokens=128, **fields)
            return reply.choices[0].message

        return list(pool.map(one, conversations))

    with server(result.out, "auto", "--workspace", scratch / "ratings") as port, ThreadPoolExecutor(16) as pool:
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        yield ask


def _show_share(title: str, answers: list[Any], expected: Sequence[str]) -> None:
    share = statistics.mean(own.content.strip() == right for own, right in zip(answers, expected, strict=True))
    print(f"{title}: {share:.1%} of {len(answers):,}", flush=True)


def _banking(data: Path, part: str) -> list[tuple[str, str]]:
    with (data / f"banking77/{part}.csv").open(newline="") as file:
        return [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]


def banking(data: Path, model: str, scratch: Path, **settings: Any) -> None:
    rows = [{"messages": _said(*row)} for row in random.Random(0).sample(_banking(data, "train"), 1000)]
    questions, labels = zip(*_banking(data, "test"), strict=True)
    with _tuned("banking77", rows, model, scratch, **settings) as ask:
        _show_share("Right", ask(list(map(_said, questions))), labels)


def _desk_replies() -> dict[str, str]:
    return dict(line.split("\t") for line in Path(__file__).with_name("desk_replies.tsv").read_text().splitlines())


def desk(data: Path, model: str, scratch: Path, **settings: Any) -> None:
    """20 random intents of Banking77, each with 10 questions and a model-written stock reply."""
    replies = _desk_replies()
    train, test = ([(q, replies[k]) for q, k in _banking(data, part) if k in replies] for part in ("train", "test"))
    generator, (questions, expected) = random.Random(0), zip(*test, strict=True)
    rows = [row for reply in replies.values() for row in generator.sample([r for r in train if r[1] == reply], 10)]
    with _tuned("desk", [{"messages": _said(*row)} for row in rows], model, scratch, **settings) as ask:
        _show_share("Right", ask(list(map(_said, questions))), expected)
        second = [_said(*generator.choice(test), question) for question in questions]
        _show_share("Right as a second turn", ask(second), expected)


def clinc(data: Path, model: str, scratch: Path, **settings: Any) -> None:
    rows = [{"messages": _said(row["text"], row["label"])} for row in read(data / "clinc/train.jsonl")]
    with _tuned("clinc", rows, model, scratch, decline=DECLINE, **settings) as ask:
        for part, title in ("test", "Right"), ("out_of_scope", "Declined"), ("near_scope", "Declined, if near"):
            test = read(data / f"clinc/{part}.jsonl")
            _show_share(title, ask([_said(row["text"]) for row in test]), [row.get("label", DECLINE) for row in test])


def _show_slots(found: list[tuple[Any, Any]], test: list[dict]) -> None:
    """Each answer is an intent and its slots."""
    ours, right = (
        Counter((i, key, str(value)) for i, slots in enumerate(each) for key, value in slots.items())
        for each in ([slots for _, slots in found], [row["slots"] for row in test])
    )
    intents = sum(intent == row["intent"] for (intent, _), row in zip(found, test, strict=True))
    hits, total = (ours & right).total(), (ours + right).total()
    print(f"F1 of slots: {2 * hits / total:.3f}; intents right: {intents / len(test):.1%}")
    print(f"F1 with the intent as a field: {2 * (hits + intents) / (total + 2 * len(test)):.3f}")


def _record(text: str) -> dict:
    with suppress(ValueError):
        return record if isinstance(record := json.loads(text), dict) else {}
    return {}


def snips_records(data: Path, model: str, scratch: Path, **settings: Any) -> None:
    train, test = (read(data / f"snips/{part}.jsonl") for part in ("train", "test"))
    rows = [{"messages": _said(row["text"], json.dumps({"intent": row["intent"]} | row["slots"]))} for row in train]
    with _tuned("snips-records", rows, model, scratch, **settings) as ask:
        records = [_record(answer.content) for answer in ask([_said(row["text"]) for row in test])]
    _show_slots([(record.pop("intent", None), record) for record in records], test)


def snips_calls(data: Path, model: str, scratch: Path, **settings: Any) -> None:
    """Each intent is a tool, and its slots are the tool's parameters."""
    train, test = (read(data / f"snips/{part}.jsonl") for part in ("train", "test"))
    slots: dict[str, dict] = {}
    for row in train:
        slots.setdefault(row["intent"], {}).update({key: {"type": "string"} for key in row["slots"]})
    functions = [{"name": name, "parameters": {"type": "object", "properties": own}} for name, own in slots.items()]
    tools = [{"type": "function", "function": function} for function in functions]

    def call(row: dict) -> dict:
        function = {"name": row["intent"], "arguments": json.dumps(row["slots"])}
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}

    rows = [{"messages": [*_said(row["text"]), call(row)], "tools": tools} for row in train]
    with _tuned("snips-calls", rows, model, scratch, **settings) as ask:
        calls = [answer.tool_calls for answer in ask([_said(row["text"]) for row in test], tools=tools)]
    _show_slots([(c[0].function.name, _record(c[0].function.arguments)) if c else (None, {}) for c in calls], test)


def unseen_prompts(data: Path, scratch: Path) -> Iterator[tuple[Path, list[str]]]:
    """The desk and record models that earlier parts have left in `scratch`, each with 16 of its test prompts."""
    questions = [question for question, intent in _banking(data, "test") if intent in _desk_replies()]
    commands = [row["text"] for row in read(data / "snips/test.jsonl")]
    for name, prompts in ("desk", questions), ("snips-records", commands):
        if (scratch / name).exists():
            yield scratch / name, random.Random(0).sample(prompts, 16)


TASKS = banking, desk, clinc, snips_records, snips_calls
