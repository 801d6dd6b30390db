"""Data augmentation: variations of a conversation that leave its right answers as they are."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files

from tutelage.data.rows import Row
from tutelage.text.messages import Message

TYPO_RATE = 0.1  # the share of words that are mistyped
RECOMBINED_WORDS = range(
    3, 61
)  # the length of a question that is recombined. Parts of a longer one may say too little.
# Model-written. None asks for a style, a length or a language: answers that ignored it would teach disobedience.
APP_PROMPTS = (files("tutelage") / "bundled/system_prompts.txt").read_text("utf-8").splitlines()

_KEYBOARD = "qwertyuiop", "asdfghjkl", "zxcvbnm"
_NEIGHBOURS = {key: row[max(i - 1, 0) : i] + row[i + 1 : i + 2] for row in _KEYBOARD for i, key in enumerate(row)}
# Numbers, codes, addresses and short words are left alone: one wrong key changes what they mean.
_WORD = re.compile(r"(?<!\S)[A-Za-z][a-z]{3,}(?=[.,;:!?]*(\s|$))")


def system_prompt(messages: list[Message]) -> str | None:
    return messages[0]["content"] if messages[0]["role"] == "system" else None


def with_system_prompt(messages: list[Message], prompt: str) -> list[Message]:
    return [{"role": "system", "content": prompt}, *messages[system_prompt(messages) is not None :]]


def with_typos(messages: list[Message], generator: random.Random) -> list[Message]:
    """Typing mistakes in user turns, so that a model tuned on tidy questions copes with real ones."""

    def mistype(found: re.Match[str]) -> str:
        word = found[0]
        if generator.random() >= TYPO_RATE:
            return word
        i = generator.randrange(1, len(word) - 1)
        this, following = word[i], word[i + 1]
        slips = [following, following + this, this + this + following, generator.choice(_NEIGHBOURS[this]) + following]
        return word[:i] + generator.choice(slips) + word[i + 2 :]

    return [m | {"content": _WORD.sub(mistype, m["content"])} if m["role"] == "user" else m for m in messages]


class Recombiner:
    """Makes new questions from the words of those that share an answer.

    With ten questions for an answer, a model can learn each by heart. These make it learn which words they share.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self._peers: dict[tuple[str | None, str], list[list[str]]] = defaultdict(list)
        for row in rows:
            if words := _question(row.messages):
                self._peers[_outcome(row.messages)].append(words)

    def __call__(self, messages: list[Message], generator: random.Random) -> list[Message]:
        """The question's start with another's end, or else as many words drawn from all of them."""
        if not (words := _question(messages)) or len(peers := self._peers.get(_outcome(messages), [])) < 2:
            return messages
        if generator.random() < 0.5:
            other = generator.choice(peers)
            head, tail = (round(len(each) * generator.uniform(0.3, 0.7)) for each in (words, other))
            words = words[:head] + other[tail:]
        else:
            words = [generator.choice(peer) for peer in generator.choices(peers, k=len(words))]
        return [*messages[:-2], messages[-2] | {"content": " ".join(words)}, messages[-1]]


def _question(messages: list[Message]) -> list[str]:
    """The words of a single exchange's question, if it can be recombined."""
    if [turn["role"] for turn in messages if turn["role"] != "system"] != ["user", "assistant"]:
        return []
    is_plain = messages[-2]["role"] == "user" and messages[-1].keys() <= {"role", "content"}  # no thought, no call
    return words if is_plain and len(words := messages[-2]["content"].split()) in RECOMBINED_WORDS else []


def _outcome(messages: list[Message]) -> tuple[str | None, str]:
    return system_prompt(messages), messages[-1]["content"].strip()
