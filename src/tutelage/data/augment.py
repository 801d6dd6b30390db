"""Data augmentation: variations of a conversation that leave its right answers as they are."""

import random
import re
from importlib.resources import files

from tutelage.text.messages import Message

TYPO_RATE = 0.1  # the share of words that are mistyped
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
