"""What each step of `sft` trains on: the user's rows, varied as real use varies them, and some general rows."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tutelage.batch import Example
from tutelage.data.augment import APP_PROMPTS, system_prompt, with_system_prompt, with_typos
from tutelage.data.examples import encode_rows
from tutelage.data.rows import Row
from tutelage.methods.general_rows import SMALL_TALK
from tutelage.methods.job import Job
from tutelage.options import SftOptions

JOINED_SHARE = 0.3  # of an assistant's rows: these follow the row before them, as a later turn of its conversation
JOINED_CHARACTERS = 1000  # the longest conversation that joining makes


class Mixture:
    """`general` rows come in turn, --replay of them for each of the user's. With `joins`, rows also become later turns.

    A step's examples depend on its number alone, so resuming is exact.
    """

    def __init__(self, job: Job[SftOptions], general: Sequence[Row], *, joins: bool) -> None:
        self._job, self._groups, self._general, self._joins = job, job.train.groups(), general, joins
        systems = {system_prompt(row.messages) for row in job.train_rows if row.messages}
        self._varies_system = len(systems) == 1  # where rows have different ones, their answers may depend on them
        self._system = systems.pop() if self._varies_system else None

    def take(self, step: int) -> list[Example]:
        """Every other step has a system prompt like an app's, or the model would learn its task under one prompt only.

        A step's rows all get the same one, so that it is still computed once.
        """
        job, generator = self._job, random.Random(f"{self._job.options.seed} {step}")
        system = generator.choice(APP_PROMPTS) if self._varies_system and step % 2 else self._system
        groups = job.schedule.take(self._groups, step)
        own = [job.train.rows[group[0]] for group in groups]
        # General rows are offered the same tools, which teaches when not to call one.
        general = [replace(row, tools=own[0].tools) for row in self._general_rows(step)]
        parts = [(row, [job.train.examples[i] for i in group]) for row, group in zip(own, groups, strict=True)]
        parts += [(row, []) for row in general]
        if self._joins:
            parts = list(_joined(generator.sample(parts, len(parts)), generator))

        examples = []
        for row, clean in parts:
            messages = with_typos(row.messages, generator) if job.options.augment else row.messages
            messages = with_system_prompt(messages, system) if messages and system else messages
            if clean and messages == row.messages:
                examples += clean
                continue
            # A general row has no reasoning, and must not teach a model to skip its own.
            varied = encode_rows([replace(row, messages=messages)], job.encoder, job.max_length, skips=bool(clean))
            examples += clean if clean and (varied.cut or varied.unusable) else varied.examples
        return examples

    def _general_rows(self, step: int) -> list[Row]:
        each = (self._job.options.replay or 0) * self._job.options.batch_size * bool(self._general)
        return [self._general[i % len(self._general)] for i in range(round((step - 1) * each), round(step * each))]


type _Part = tuple[Row, list[Example]]  # a row, and its examples if it is one of the user's, as it was read


def _joined(parts: list[_Part], generator: random.Random) -> Iterator[_Part]:
    """Make some rows later turns of the one before, so that single turns teach follow-ups and changes of subject."""
    last, *rest = parts
    for part in rest:
        first, second = last[0], part[0]
        turns = [turn for turn in second.messages if turn["role"] != "system"]
        wanted = generator.random() < JOINED_SHARE or (len(turns) == 2 and turns[0]["content"] in SMALL_TALK)
        if wanted and len(turns) == 2 and _can_go_on(first, second):
            last = replace(second, messages=first.messages + turns), []
        else:
            yield last
            last = part
    yield last


def _can_go_on(first: Row, second: Row) -> bool:
    return (
        bool(first.messages)
        and not (first.unfinished or "tool_calls" in first.messages[-1])
        and (first.tools, system_prompt(first.messages)) == (second.tools, system_prompt(second.messages))
        and sum(len(turn["content"]) for turn in first.messages + second.messages) <= JOINED_CHARACTERS
    )
