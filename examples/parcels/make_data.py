"""Writes the example's three data files. Their wording is model-written, and their values are random.

calls.jsonl teaches the form of a call. It has other tools than the shop's, and no call in it uses another's result.
train.jsonl and test.jsonl ask where orders are, and share no order or parcel.
"""

import json
import random
from pathlib import Path

import shop

import tutelage

HELD_OUT, FORM_ROWS = 100, 64
QUESTIONS = "Which city is order {} in?", "What city has my order {} reached?", "Tell me the city that order {} is in."
rng = random.Random(0)


def get_price(item: str):
    """Give the price of an item."""


def count_stock(item: str):
    """Count the items in stock."""


def find_guest(room: int):
    """Say who stays in a room."""


def check_table(table: int):
    """Look up a table's seats."""


def get_gate(flight: str):
    """Find the gate of a flight."""


def read_meter(meter: str):
    """Read a meter."""


def _item():
    return rng.choice(["tea", "rice", "soap", "milk", "paper", "salt", "bread", "glue"])


def _number():
    return rng.randrange(10, 999)


def _code():
    return f"{rng.choice('ACFLS')}{_number()}"


def _name():
    return rng.choice(["Anna", "Omar", "Li", "Peter", "Maria", "Sam"])


# For each tool: its argument, its result, a question, and the answer.
USES = {
    get_price: ("item", _item, "price", _number, "what does {} cost", "{} costs {}"),
    count_stock: ("item", _item, "stock", _number, "how much {} is left", "the stock of {} is {}"),
    find_guest: ("room", _number, "guest", _name, "who is in room {}", "the guest in room {} is {}"),
    check_table: ("table", _number, "seats", _number, "how many seats has table {}", "table {} has {} seats"),
    get_gate: ("flight", _code, "gate", _number, "which gate is flight {} at", "flight {} is at gate {}"),
    read_meter: ("meter", _code, "reading", _number, "what does meter {} show", "meter {} shows {}"),
}
PAIRS = (get_price, find_guest), (check_table, get_gate), (read_meter, count_stock)


def form_row():
    """One question and its call, or two unrelated questions with a call for each."""
    offered = rng.choice(PAIRS)
    questions, turns, answers = [], [], []
    for tool in rng.sample(offered, rng.choice([1, 2])):
        parameter, make_argument, key, make_result, question, answer = USES[tool]
        argument, result = make_argument(), make_result()
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": {parameter: argument}}}
        turns += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": json.dumps({key: result})}]
        questions.append(question.format(argument))
        answers.append(answer.format(argument, result))
    asked, answered = (text[0].upper() + text[1:] for text in map(", and ".join, (questions, answers)))
    messages = [{"role": "user", "content": f"{asked}?"}, *turns, {"role": "assistant", "content": f"{answered}."}]
    return {"messages": messages, "tools": tutelage.tool_schemas(offered)}


def main(folder=Path(__file__).parent):
    orders = [
        {"prompt": rng.choice(QUESTIONS).format(order), "answer": shop.PARCELS[parcel]}
        for order, parcel in shop.ORDERS.items()
    ]
    files = {"calls": [form_row() for _ in range(FORM_ROWS)], "train": orders[HELD_OUT:], "test": orders[:HELD_OUT]}
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


if __name__ == "__main__":
    main()
