"""Flaws that show without a model: repeats, contradictions, misspelt labels, and records unlike the rest.

Each check yields (the row's index, a `Flaw`).
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple

from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.text.messages import Message, check_json, kind_of, to_json

MIN_RECORDS, USUAL = 10, 0.95  # among this many records, what this share of them do is the rule
_COURTESIES = re.compile(r"^(hi|hello|hey)[,.!]|\bplease\b|(?<=[,.?!]) (thanks|thank you)\W*$")
_PUNCTUATION = re.compile(r"[.,!?;:]+(?!\S)|[。、'’]|(?<=[^\d])[,!?]")  # not that within 1.5, 1,000 or a.b


class Flaw(NamedTuple):
    suspicion: float  # from 0 to 1; it orders the rows
    problem: str
    reason: str
    suggestion: str = ""


type Flaws = Iterator[tuple[int, Flaw]]


def answer_text(row: Row) -> str:
    """What the row teaches about its prompt, with the keys of any JSON in order."""
    if row.kind in ("text", "prompt"):
        return row.expected or ""
    if row.kind != "answer":
        return to_json(row.ranked) if row.ranked else "good" if row.label else "bad"
    return _said(row.messages[-1])


def _said(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    value = calls or _record(message["content"])
    return message["content"].strip() if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _record(text: str) -> Any:
    """A JSON object or list, or None."""
    try:
        check_json(value := json.loads(text) if text.lstrip().startswith(("{", "[")) else None, "")
    except (ValueError, RecursionError, UserError):
        return None
    return value


def _plain(text: str) -> str:
    """Without case, spacing, a sentence's punctuation and words of courtesy."""
    return " ".join(_PUNCTUATION.sub("", _COURTESIES.sub("", _folded(text))).split()) or text


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def is_typo(one: str, other: str) -> bool:
    """Whether two texts differ by one letter or one swap, inside a word of at least four letters."""
    if abs(len(one) - len(other)) > 1:
        return False
    start = _shared_start(one, other)
    end = _shared_start(one[start:][::-1], other[start:][::-1])
    own, theirs = one[start : len(one) - end], other[start : len(other) - end]
    if not ((own + theirs).isalpha() and (max(len(own), len(theirs)) == 1 or (len(own) == 2 and own == theirs[::-1]))):
        return False
    if unicodedata.east_asian_width((own + theirs)[0]) == "W":  # there a character is a word
        return False
    around = re.split(r"[\W\d_]", one[:start])[-1] + re.split(r"[\W\d_]", one[len(one) - end :])[0]
    return len(around) + max(len(own), len(theirs)) >= 4


def _shared_start(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _with_typos(texts: Iterable[str]) -> dict[str, str]:
    """Maps each text to one that stands for all those within a typo of it.

    Only neighbours in sorted order are compared, forwards and backwards, as a typo spares the start or the end.
    """
    parent = {text: text for text in texts}

    def root(text: str) -> str:
        while parent[text] != text:
            text = parent[text]
        return text

    for order in sorted(parent), sorted(parent, key=lambda text: text[::-1]):
        for one, other in pairwise(order):
            if is_typo(one, other):
                parent[root(other)] = root(one)
    return {text: root(text) for text in parent}


def same_prompts(rows: Sequence[Row]) -> list[list[int]]:
    """The rows' indices, in groups that ask the same or nearly so. Answers that people judged count as asked."""

    def asked(row: Row) -> str:
        judged = sorted(row.answers) if row.kind in ("ranking", "thumb") else []
        return " | ".join(map(_plain, [row.text] if row.text else [*map(_said, row.prompt), *judged]))

    texts, groups = list(map(asked, rows)), defaultdict(list)
    roots = _with_typos(texts)
    for i, (row, text) in enumerate(zip(rows, texts, strict=True)):
        groups[roots[text], to_json(row.tools)].append(i)
    return list(groups.values())


def originals(groups: list[list[int]], answers: Sequence[str]) -> dict[int, int]:
    """Maps each row to the first one that has its prompt and its answer, which may be itself."""
    firsts: dict[tuple[int, str], int] = {}
    return {i: firsts.setdefault((group[0], " ".join(answers[i].split())), i) for group in groups for i in group}


def contradictions(rows: Sequence[Row], groups: list[list[int]], original: Mapping[int, int]) -> Flaws:
    """Rows that give one prompt different answers. The rarer answer is the more suspect."""
    for group in groups:
        votes = Counter(original[i] for i in group)
        leaders = [i for i, _ in votes.most_common(2)]
        for i in group if len(votes) > 1 else ():
            other = leaders[leaders[0] == original[i]]
            how = "the same" if rows[i].prompt == rows[other].prompt else "nearly the same"
            reason = f"{rows[other].place} has {how} prompt and another answer: {answer_text(rows[other])[:100]}"
            yield i, Flaw(0.2 + 0.2 * (1 - votes[original[i]] / len(group)), "contradictory", reason)


def misspellings(names: Iterable[str]) -> dict[str, str]:
    """Names that differ from a commoner one only in case and spacing or, if they are far rarer, by a typo."""
    counts, spellings = Counter(names), defaultdict(list)
    for name, _ in counts.most_common():
        parts = re.split(r"(?<=\w)[\s_-]+(?=[^\W\d])|\s+", _folded(name).rstrip("."))
        spellings["".join(parts)].append((name, " ".join(parts)))
    found, usual = dict[str, str](), list[tuple[str, str]]()
    for (first, words), *others in spellings.values():
        meant = (name for name, known in usual if counts[name] >= 3 * counts[first] and is_typo(words, known))
        if (right := next(meant, first)) == first and counts[first] >= 3:
            usual.append((first, words))
        found |= {name: right for name, _ in [(first, words), *others] if name != right}
    return found


def record_flaws(rows: Sequence[Row]) -> Flaws:
    """In the arguments of each tool and, if most answers are JSON, in those."""
    answers, arguments = {}, defaultdict[str, list[tuple[int, Any]]](list)
    for i, row in enumerate(rows):
        offered = {tool["function"]["name"] for tool in row.tools or ()}
        for call in (call["function"] for message in row.messages for call in message.get("tool_calls", ())):
            arguments[call["name"]].append((i, call["arguments"]))
            if offered and call["name"] not in offered:
                yield i, Flaw(1, "unknown tool", f"It calls {call['name']}, which is not among its tools.")
        if row.kind == "answer" and "tool_calls" not in row.messages[-1]:
            answers[i] = row.messages[-1]["content"]
    records = {i: record for i, text in answers.items() if (record := _record(text)) is not None}
    if len(records) > len(answers) / 2:
        for i in answers.keys() - records.keys():
            yield i, Flaw(1, "invalid JSON", "The answer is not a JSON object or list, as most others are.")
        yield from _odd_fields(list(records.items()), "records")
    for name, calls in arguments.items():
        yield from _odd_fields(calls, f"calls of {name}")


def _odd_fields(records: list[tuple[int, Any]], what: str) -> Flaws:
    fields = [(i, dict(_fields(record))) for i, record in records]
    counts = Counter(name for _, own in fields for name in own)
    kinds = Counter(pair for _, own in fields for pair in own.items())
    meant, most = misspellings(counts.elements()), max(1, (1 - USUAL) * len(records))
    # Where names are data, as in a record of prices by product, most are rare.
    judged = len(records) >= MIN_RECORDS and sum(n for n in counts.values() if n == 1) < counts.total() / 5
    required = [name for name, n in counts.items() if judged and n >= len(records) - most]
    for i, own in fields:
        for name, kind in own.items():
            if name in meant:
                yield i, Flaw(0.9, "odd field", f"Other {what} spell the field {name} as {meant[name]}.")
            elif judged and counts[name] == 1:
                yield i, Flaw(0.3, "odd field", f"None of the other {what} has the field {name}.")
            elif kind != "null" and counts[name] >= MIN_RECORDS and kinds[name, kind] <= max(1, counts[name] // 20):
                yield i, Flaw(0.6, "odd field", f"The field {name} is {kind} here, and seldom in other {what}.")
        if missing := [name for name in required if name not in {meant.get(name, name) for name in own}]:
            yield i, Flaw(0.6, "odd field", f"It lacks {', '.join(missing)}, which nearly all {what} have.")


def _fields(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each field's dotted name, and the kind of its value."""
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name, kind_of(inner)
            yield from _fields(inner, f"{prefix}{name}.")
