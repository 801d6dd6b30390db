"""What each step of `sft` trains on: the user's rows, varied as real use varies them, and some general rows."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tutelage.batch import Example
from tutelage.console import count
from tutelage.data.augment import APP_PROMPTS, system_prompt, with_system_prompt, with_typos
from tutelage.data.examples import Encoded, encode_rows
from tutelage.data.question_spans import QuestionMarker
from tutelage.data.recombine import Recombiner
from tutelage.data.rows import Row
from tutelage.methods.general_rows import SMALL_TALK
from tutelage.methods.job import Job
from tutelage.options import SftOptions
from tutelage.text.messages import Message, Tool

JOINED_SHARE = 0.3  # of an assistant's rows: these follow the row before them, as a later turn of its conversation
JOINED_CHARACTERS = 1000  # the longest conversation that joining makes


class Mixture:
    """`general` rows come in turn, --replay of them for each of the user's. With `joins`, rows also become later turns.

    A step's examples depend on its number alone, so resuming is exact.
    """

    def __init__(
        self, job: Job[SftOptions], general: Sequence[Row], marker: QuestionMarker | None, *, joins: bool
    ) -> None:
        self._job, self._groups, self._general, self._joins = job, job.train.groups(), general, joins
        self._marker, self._general_per_step = marker, (job.options.replay or 0) * job.options.batch_size
        systems = {system_prompt(row.messages) for row in job.train_rows if row.messages}
        self._varies_system = len(systems) == 1  # where rows have different ones, their answers may depend on them
        self._system = systems.pop() if self._varies_system else None
        self._recombiner = Recombiner(job.train_rows if job.options.recombine else [])
        encoded = self._unvaried([replace(row, tools=job.train.rows[0].tools) for row in general])
        if too_long := len(encoded.cut) + len(encoded.unusable):
            job.reporter.say(f"Cut or left out by --max-length {job.max_length}: {count(too_long, 'general row')}.")

    def take(self, step: int) -> list[Example]:
        """Every other step has a system prompt like an app's, or the model would learn its task under one prompt only.

        A step's rows all get the same one, so that it is still computed once.
        """
        job, generator = self._job, random.Random(f"{self._job.options.seed} {step}")
        system = generator.choice(APP_PROMPTS) if self._varies_system and step % 2 else self._system
        groups = job.schedule.take(self._groups, step)
        own = [job.train.rows[group[0]] for group in groups]
        parts = [_Part(row, [job.train.examples[i] for i in group]) for row, group in zip(own, groups, strict=True)]
        if share := job.options.recombine:
            parts = [self._recombined(part, generator) if generator.random() < share else part for part in parts]
        parts += [_Part(row, []) for row in self._general_rows(step, own[0].tools)]
        chains = _chains(generator.sample(parts, len(parts)), generator) if self._joins else ([p] for p in parts)

        def varied(row: Row, clean: list[Example]) -> list[Example]:
            """No examples, unless the row with its variations is whole within --max-length."""
            messages = with_typos(row.messages, generator) if job.options.augment else row.messages
            messages = with_system_prompt(messages, system) if messages and system else messages
            if clean and messages == row.messages:
                return self._marked(clean, messages)
            # A general row has no reasoning, and must not teach a model to skip its own.
            encoded = encode_rows([replace(row, messages=messages)], job.encoder, job.max_length, skips=bool(clean))
            return [] if encoded.cut else self._marked(encoded.examples, messages)

        # Joining and varying must cost no row its answer. What does not fit is trained apart, and then unvaried.
        examples = []
        for chain in list(chains):
            if len(chain) > 1 and (joined := varied(reduce(_followed_by, (part.row for part in chain)), [])):
                examples += joined
                continue
            for row, clean in chain:
                examples += varied(row, clean) or clean or self._unvaried([row]).examples
        return examples

    def _marked(self, examples: list[Example], messages: list[Message]) -> list[Example]:
        return [*examples[:-1], self._marker(examples[-1], messages)] if self._marker and examples else examples

    def _recombined(self, part: "_Part", generator: random.Random) -> "_Part":
        if (messages := self._recombiner(part.row.messages, generator)) is part.row.messages:
            return part
        encoded = encode_rows([row := replace(part.row, messages=messages)], self._job.encoder, self._job.max_length)
        return part if encoded.cut or encoded.unusable else _Part(row, encoded.examples)

    def _unvaried(self, general: Sequence[Row]) -> Encoded:
        if system := self._system:
            general = [replace(row, messages=with_system_prompt(row.messages, system)) for row in general]
        return encode_rows(list(general), self._job.encoder, self._job.max_length, skips=False)

    def _general_rows(self, step: int, tools: list[Tool] | None) -> list[Row]:
        """Every other one offers `tools`, which teaches when not to call. The rest keep plain chat as it was."""
        each = self._general_per_step * bool(self._general)
        numbers = range(round((step - 1) * each), round(step * each))
        return [replace(self._general[i % len(self._general)], tools=tools if i % 2 else None) for i in numbers]


class _Part(NamedTuple):
    row: Row
    clean: list[Example]  # its examples with no typos or other system prompt, if it is one of the user's


def _chains(parts: list[_Part], generator: random.Random) -> Iterator[list[_Part]]:
    """Runs of rows to join into conversations, so that single turns teach follow-ups and changes of subject."""
    chain, so_far = parts[:1], parts[0].row
    for part in parts[1:]:
        turns = _turns(part.row)
        wanted = generator.random() < JOINED_SHARE or (len(turns) == 2 and turns[0]["content"] in SMALL_TALK)
        if wanted and len(turns) == 2 and _can_go_on(so_far, part.row):
            chain, so_far = [*chain, part], _followed_by(so_far, part.row)
        else:
            yield chain
            chain, so_far = [part], part.row
    yield chain


def _turns(row: Row) -> list[Message]:
    return [turn for turn in row.messages if turn["role"] != "system"]


def _followed_by(first: Row, second: Row) -> Row:
    return replace(second, messages=first.messages + _turns(second))


def _can_go_on(first: Row, second: Row) -> bool:
    return (
        bool(first.messages)
        and not (first.unfinished or "tool_calls" in first.messages[-1])
        and (first.tools, system_prompt(first.messages)) == (second.tools, system_prompt(second.messages))
        and sum(len(turn["content"]) for turn in first.messages + second.messages) <= JOINED_CHARACTERS
    )
