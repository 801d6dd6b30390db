"""Rows that teach a model to answer from retrieved passages, with distractors among them (RAFT; Zhang et al., 2024).

The passages are most of a row's tokens. So a step's rows all ask about the same ones, which are computed once.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tutelage.data.augment import APP_PROMPTS
from tutelage.data.rows import Row
from tutelage.documents.citing import quote_for
from tutelage.documents.index import RETRIEVED, Index
from tutelage.documents.passages import Passage
from tutelage.documents.prompt import DECLINE, with_passages
from tutelage.documents.spans import contains
from tutelage.methods.general_rows import SMALL_TALK, exchange, off_topic_prompts
from tutelage.methods.questions import Question
from tutelage.options import SftOptions
from tutelage.text.messages import Message

DECLINED_SHARE = 0.3
SMALL_TALK_SHARE = 0.01
BEST_WEIGHT = 3  # of a question on the best passage, against one on a distractor: retrieval usually ranks it first
EDITED_SHARE = 0.5  # of the steps: their numbers are changed, so that only reading gives the right one
LATER_TURN_SHARE = APP_PROMPT_SHARE = 0.2
_SIZES = 1, 2, *[RETRIEVED] * 8  # a search may find fewer passages


class Steps:
    """Only `passages` are shown, so held-out ones are never even distractors."""

    def __init__(
        self, questions: Sequence[Question], passages: Collection[Passage], index: Index, options: SftOptions
    ) -> None:
        self._questions, self._options = random.Random(options.seed).sample(questions, len(questions)), options
        self._on, self._near = defaultdict[Passage, list[Question]](list), defaultdict[Passage, list[Question]](list)
        self._distractors: dict[Question, list[Passage]] = {}
        for question in questions:
            found = [own for own in index.search(question.text, 2 * RETRIEVED) if own in passages]
            self._distractors[question] = [own for own in found if own != question.passage]
            self._on[question.passage].append(question)
            for passage in self._distractors[question][:RETRIEVED]:
                self._near[passage].append(question)
        self._general = off_topic_prompts([exchange(own.text, own.answer) for own in questions], 1000, options.seed)

    def rows(self, step: int) -> list[Row]:
        """They depend on the step's number alone, so resuming is exact."""
        generator, options = random.Random(f"{self._options.seed} {step}"), self._options
        first = self._questions[step % len(self._questions)]
        shown = [first.passage, *self._distractors[first]][: generator.choice(_SIZES)]
        edit = _renumbering(generator) if generator.random() < EDITED_SHARE else str
        edited = [replace(own, heading=edit(own.heading), text=edit(own.text)) for own in shown]
        opening = self._opening(generator)

        def row(question: str, reply: str, passages: Sequence[Passage] = edited) -> Row:
            turns = exchange(with_passages(question, passages), reply).messages
            return Row(f"a row on {first.passage.source}", [*opening, *turns], None, None, {})

        # Sorting by an exponential variate draws without replacement, in proportion to the rates.
        rates = {own: BEST_WEIGHT if passage == first.passage else 1 for passage in shown for own in self._on[passage]}
        answerable = sorted(rates, key=lambda own: own != first and generator.expovariate(rates[own]))
        rows, decline = [], options.decline or DECLINE
        for number in range(options.batch_size):
            if (draw := generator.random()) < SMALL_TALK_SHARE:
                rows.append(row(*generator.choice(list(SMALL_TALK.items())), generator.choice([edited, []])))
            elif draw < DECLINED_SHARE:
                unanswerable = edit(self._unanswerable(shown, generator))
                rows.append(row(unanswerable, decline, edited if generator.random() > 0.05 else []))
            else:
                question = answerable[number % len(answerable)]
                rows.append(row(edit(question.text), edit(question.answer)))
        return rows

    def _opening(self, generator: random.Random) -> list[Message]:
        """What may come before a question in real use: an app's system prompt, and an earlier exchange."""
        opening: list[Message] = []
        if generator.random() < APP_PROMPT_SHARE:
            opening.append({"role": "system", "content": generator.choice(APP_PROMPTS)})
        if generator.random() < LATER_TURN_SHARE:
            earlier = generator.choice(self._questions)
            quoted = earlier.answer + quote_for(earlier.answer, earlier.text, [earlier.passage])
            reply = generator.choice([quoted, self._options.decline or DECLINE])
            opening += [turn | {"weight": 0} for turn in exchange(earlier.text, reply).messages]
        return opening

    def _unanswerable(self, shown: list[Passage], generator: random.Random) -> str:
        """A question for which a search finds these passages, or any on other passages, or one on another subject."""
        near = [question for passage in shown for question in self._near[passage]]
        [pool] = generator.choices([near, self._questions, []], [3, 2, 1])
        for question in generator.sample(pool, min(20, len(pool))):
            if not any(own == question.passage or contains(own.text, question.answer) for own in shown):
                return question.text
        return generator.choice(self._general)


def verdict_rows(questions: Sequence[Question], index: Index) -> list[tuple[str, str | None, list[Passage]]]:
    """Each question with what a search finds. Every other one is asked again without the passages that answer it."""
    asked: list[tuple[str, str | None, list[Passage]]] = []
    for number, question in enumerate(questions):
        found = index.search(question.text, 4 * RETRIEVED)
        asked.append((question.text, question.answer, found[:RETRIEVED]))
        if number % 2 == 0:
            others = [own for own in found if own != question.passage and not contains(own.text, question.answer)]
            asked.append((question.text, None, others[:RETRIEVED]))
    return asked


def _renumbering(generator: random.Random) -> Callable[[str], str]:
    """Changes the last digit of each number, alike wherever it stands (after Longpre et al., 2021)."""
    digits = dict(zip("23456789", generator.sample("23456789", 8), strict=True))  # 0 and 1 would spoil the grammar
    return lambda text: re.sub(r"[2-9](?![.,]?\w)", lambda found: digits[found[0]], text, flags=re.ASCII)
