"""What tuning did outside the held-out rows: to general knowledge, to later turns, and to off-topic questions."""

import re

from tutelage.evals.matching import as_text
from tutelage.evals.results import Details, Metric, Output, Results, Score


def knows(output: Output) -> bool:
    """A general question's answer is a few words that the reply must hold, with `|` between its spellings."""
    return bool(re.search(rf"\b({as_text(output.expected)})\b", as_text(output.written), re.IGNORECASE))


def general(results: Results) -> Score | None:
    return None if results.decline else results.probe("general").share(knows)


def forgotten(results: Results) -> Details:
    asked = results.probe("general")
    lost = (s for i, s in asked.samples().items() if asked.old and knows(asked.old[i]) and not knows(asked.new[i]))
    return {"General questions that it has forgotten": [{"question": s.prompt, "answer": s.answer} for s in lost]}


def second_turn(results: Results) -> Score | None:
    return results.probe("second turn").share(results.is_right)


def declined(results: Results) -> Score | None:
    asked = results.probe("general")
    return asked.share(lambda output: as_text(output.written) == results.decline) if results.decline else None


def wrongly_declined(results: Results) -> Score | None:
    if not (text := results.decline):
        return None
    return results.share(lambda out: as_text(out.written) == text, among=lambda out: as_text(out.expected) != text)


METRICS = [
    Metric("second_turn", "Right as a second turn", ".1%", ("answers",), second_turn),
    Metric("general", "General questions right", ".1%", ("answers",), general, details=forgotten),
    Metric("declined", "Off-topic declined", ".1%", ("answers",), declined),
    Metric("wrongly_declined", "Wrongly declined", ".1%", ("answers",), wrongly_declined, sign=-1),
]
