"""Questions that go beyond the held-out rows, to find what tuning broke and what would make the model better."""

import random
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import accumulate, chain, zip_longest

from tutelage.data.rows import Row
from tutelage.data.task_kind import final_answer
from tutelage.engine.llm import LLM
from tutelage.evals.runner import with_shots

SECOND_TURNS = 100
FEW_SHOT_TOKENS, TEMPLATE_TOKENS = 3_000, 10  # for all the examples; the markers around each


def general_questions() -> dict[int, Row]:
    """They are model-written, and no training mixes them in."""
    lines = (files("tutelage") / "bundled/general_questions.tsv").read_text("utf-8").splitlines()
    turns = (zip(("user", "assistant"), line.split("\t"), strict=True) for line in lines)
    chats = ([{"role": role, "content": text} for role, text in pair] for pair in turns)
    return {i: Row("", chat, None, None, {}) for i, chat in enumerate(chats)}


def second_turns(rows: dict[int, Row]) -> dict[int, Row]:
    """Single turns, each after the exchange of a row with another answer, which tempts the model to repeat that."""
    single = {i: row for i, row in rows.items() if sum(turn["role"] == "user" for turn in row.messages) == 1}
    generator, asked = random.Random(0), {}
    for i in generator.sample(list(single), min(len(single), SECOND_TURNS)):
        if others := [row for row in single.values() if final_answer(row) != final_answer(single[i])]:
            asked[i] = with_shots(single[i], [generator.choice(others)])
    return asked


def few_shot_examples(llm: LLM, training: Sequence[Row]) -> list[Row]:
    """As many rows as fit in half the context. Each answer gets one before any gets a second."""
    by_answer, generator = defaultdict(list), random.Random(0)
    for row in generator.sample(training, len(training)):
        by_answer[final_answer(row)].append(row)
    budget = min(FEW_SHOT_TOKENS, llm.engine.max_seq_len // 2)
    rows = list(filter(None, chain(*zip_longest(*by_answer.values()))))[: budget // TEMPLATE_TOKENS]
    texts = [" ".join(turn["content"] for turn in row.messages if turn["role"] != "system") for row in rows]
    totals = accumulate(len(tokens) + TEMPLATE_TOKENS for tokens in llm.encoder.texts(texts))
    shots = [row for row, total in zip(rows, totals, strict=True) if total <= budget]
    return generator.sample(shots, len(shots))
