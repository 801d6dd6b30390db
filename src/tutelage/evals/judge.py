"""The verdict of a third model, which reads two models' answers in both orders so that neither gains by its place."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.engine.assistant import Assistant
from tutelage.engine.speakers import Answer, Endpoint, Local, is_endpoint
from tutelage.errors import UserError
from tutelage.evals.intervals import grouped_share, wins
from tutelage.evals.marks import SAMPLES, chunks, load, shown_as, with_shots
from tutelage.evals.verdict import Metric, Sample, Verdict
from tutelage.formats.hub import Model, locate
from tutelage.options import EvalOptions
from tutelage.text.thoughts import THINK_TAGS, THOUGHT_TOKENS, answer_of

ANSWER_TOKENS, VERDICT_TOKENS = 256, 16
_QUESTION = """Compare two answers to a conversation. Judge how correct and helpful they are, not how long.

<conversation>
{conversation}
</conversation>
{reference}
<answer A>
{first}
</answer A>

<answer B>
{second}
</answer B>

Which answer is better? Reply with one letter, A or B."""


def judge_by_model(model: Model, rows: list[Row], shots: list[Row], options: EvalOptions) -> Verdict:
    assert options.judge and options.against
    judge = (
        Endpoint(options.judge, options.judge_model, "--judge-model")
        if is_endpoint(options.judge)
        else locate(options.judge)
    )

    def answers(of: Model, examples: list[Row]) -> tuple[str, str, list[str]]:
        speaker, texts = Local(load(of, options)[0]), []
        limit = options.max_tokens or speaker.assistant.encoder.with_room_to_think(ANSWER_TOKENS)
        for chunk in chunks(len(rows), speaker.assistant.engine):
            asked = [with_shots(row, examples) for row in rows[chunk]]
            texts += [a.text.strip() for a in speaker.answer(asked, limit, 0, [0] * len(asked))]
        return shown_as(speaker.name, examples), speaker.assistant.quant, texts

    (name, quant, ours), (other, _, theirs) = answers(model, []), answers(options.against, shots)
    differing = [i for i in range(len(rows)) if ours[i] != theirs[i]]
    cases = [_case(rows[i], *order) for i in differing for order in ((ours[i], theirs[i]), (theirs[i], ours[i]))]
    leanings = (
        _asked(judge, cases)
        if isinstance(judge, Endpoint)
        else _scored(Assistant(judge, replace(options, thinking=None, draft=None)), cases)
    )
    results, split = dict.fromkeys(range(len(rows)), 0.5), 0
    for i in differing:
        first, second = next(leanings), next(leanings)
        if first is None or second is None:
            del results[i]
        else:
            results[i], split = wins(first, second), split + (first * second > 0)
    if differing and not results.keys() & set(differing):
        raise UserError("The judge gave no verdict: the cases are too long for it, or it did not answer A or B.")
    rate = grouped_share([[results[i] for i in group] for group in by_prompt(rows, results)])
    samples = [
        Sample(row.prompt[-1]["content"], row.expected or "", ours[i], theirs[i])
        for i, row in enumerate(rows[:SAMPLES])
    ]
    reason = (
        f"A tie counts half. The judge chose one letter in both orders on {split:,} of the {len(differing):,} rows "
        f"where the answers differ, and gave no verdict on {len(rows) - len(results):,}."
    )
    return Verdict(name, other, quant, len(results), samples, judged=Metric.over_chance(rate), reason=reason)


def _case(row: Row, first: str, second: str) -> Row:
    conversation = "\n".join(f"{turn['role']}: {turn['content']}" for turn in row.prompt)
    reference = f"\n<a good answer>\n{row.expected}\n</a good answer>\n" if row.expected else ""
    text = _QUESTION.format(conversation=conversation, reference=reference, first=first, second=second)
    return Row(row.place, [{"role": "user", "content": text}], None, None, {})


def _asked(judge: Endpoint, cases: list[Row]) -> Iterator[float | None]:
    """How far the judge leans to A in each case, if it says. One that turns out to think is given room to."""
    limit = VERDICT_TOKENS
    for chunk in chunks(len(cases)):
        answers = list(judge.answer(cases[chunk], limit, 0, [0] * len(cases[chunk])))
        if limit == VERDICT_TOKENS and any(map(_is_still_thinking, answers)):
            limit += THOUGHT_TOKENS
            answers = list(judge.answer(cases[chunk], limit, 0, [0] * len(cases[chunk])))
        for answer in answers:
            letters = set() if _is_still_thinking(answer) else set(re.findall(r"\b[AB]\b", answer_of(answer.text)))
            yield {"A": 1.0, "B": -1.0}[letters.pop()] if len(letters) == 1 else None


def _is_still_thinking(answer: Answer) -> bool:
    text = answer_of(answer.text).strip()
    return text.startswith(THINK_TAGS.start) or (not text and bool(answer.thought or answer.text.strip()))


def _scored(judge: Assistant, cases: list[Row]) -> Iterator[float | None]:
    """The same, as log-odds. A small model nearly always writes A, but by how much still tells the answers apart."""
    encoder = judge.encoder.with_thinking(False)  # so that the letter comes first
    for chunk in chunks(len(cases), judge.engine):
        examples = []
        for case in cases[chunk]:
            opening, endings = (
                encoder.prompt(case.messages),
                encoder.endings(encoder.prompt_text(case.messages), list("AB")),
            )
            fits = len(opening) + max(map(len, endings)) <= judge.engine.context
            examples += [
                Example(opening + end, list(range(len(opening), len(opening + end))) * fits) for end in endings
            ]
        scores = judge.engine.score(examples)
        yield from (sum(a) - sum(b) if a else None for a, b in zip(scores[::2], scores[1::2], strict=True))
