"""Samples of rows, and held-out rows that share no prompt with training."""

import random
from collections import defaultdict
from collections.abc import Iterable

from tutelage.data.rows import Row

REWORDED_FROM = "reworded_from"


def prompt_key(row: Row) -> str:
    """Rows that share any prompt share their first user turn. Case and spacing make no new prompt."""
    asked = (message["content"] for message in row.messages if message["role"] == "user")
    first = next(asked, row.text or "".join(row.ranked[:1]))
    return " ".join(first.casefold().split())


def origin_key(row: Row) -> str:
    """A wording that `tutelage generate` wrote goes with its original, or one would be a test of the other."""
    original = row.record.get(REWORDED_FROM)
    return " ".join(original.casefold().split()) if original and isinstance(original, str) else prompt_key(row)


def by_prompt(rows: list[Row], indices: Iterable[int]) -> list[list[int]]:
    """Some rows' indices, in groups that share a prompt. An interval counts each group as one observation."""
    groups = defaultdict(list)
    for index in indices:
        groups[origin_key(rows[index])].append(index)
    return list(groups.values())


def sample[T](rows: list[T], count: int | None, seed: int) -> list[T]:
    """A random sample, because files are often sorted by label. With no `count`, every row."""
    return rows if count is None or count >= len(rows) else random.Random(seed).sample(rows, count)


def hold_out(rows: list[Row], count: int, seed: int) -> list[Row]:
    """Up to `count` rows, and at most half. A prompt's rows are taken all together or not at all."""
    groups = by_prompt(rows, range(len(rows)))
    held: list[Row] = []
    for group in random.Random(seed).sample(groups, len(groups)):
        if len(held) + len(group) <= min(count, len(rows) // 2):
            held += [rows[index] for index in group]
    return held


def without_prompts_of(held: list[Row], rows: list[Row]) -> list[Row]:
    keys = {*map(prompt_key, held), *map(origin_key, held)}
    return [row for row in rows if not {prompt_key(row), origin_key(row)} & keys]
