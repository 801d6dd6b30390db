"""The verdict on example answers: one or two models run over the rows through the engine, as they would be served."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from tutelage.data.rows import Row
from tutelage.data.thinking import with_thoughts_apart
from tutelage.engine.assistant import Assistant
from tutelage.engine.sampling import Sampler, Sampling
from tutelage.evals.drift import NO_CHATS, GeneralChats
from tutelage.evals.intervals import Estimate
from tutelage.evals.marks import SAMPLE_TOKENS, SAMPLES, Scores, in_common, load, loss, score, shown_as, with_shots
from tutelage.evals.verdict import Metric, Sample, Verdict
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import Model, locate
from tutelage.options import EvalOptions

SHORT_WORDS, SHORT_BYTES = 8, 60  # an answer that a model can be expected to match exactly


@dataclass(frozen=True)
class _Marks:
    """One model's results, by the index of the row. A row that it cannot take is missing."""

    name: str
    quant: str
    scores: Scores
    answers: dict[int, str]
    general: GeneralChats


def judge_answers(model: Model, rows: list[Row], options: EvalOptions, shots: Sequence[Row] = ()) -> Verdict:
    """The models are loaded one after the other, so two need no more memory than one. The other gets the `shots`."""
    form = load_encoder(locate(model)).thought_format
    rows = [with_thoughts_apart(row, form) for row in rows]
    matching = _can_be_matched(rows)
    old = (
        _mark(options.against, [with_shots(row, shots) for row in rows], matching, None, options)
        if options.against
        else None
    )
    new = _mark(model, rows, matching, old.general if old else NO_CHATS, options)

    scored = in_common(new.scores, old.scores if old else None)
    answered = [i for i in new.answers if old is None or i in old.answers]
    samples = [
        Sample(rows[i].messages[-2]["content"], _expected(rows[i]), new.answers[i], old.answers[i] if old else None)
        for i in answered[:SAMPLES]
    ]
    return Verdict(
        model=new.name,
        against=shown_as(old.name, shots) if old else None,
        quant=new.quant,
        rows=len(scored),
        loss=loss(rows, scored, new.scores, old.scores if old else None),
        exact=_exact(rows, answered, new, old) if matching and answered else None,
        perplexity=_perplexity(rows, scored, new, old) if all(row.text is not None for row in rows) else None,
        drift=new.general.drift_from(old.general) if old else None,
        samples=samples,
    )


def _expected(row: Row) -> str:
    """The row's last answer, if there is one for a model to give in words."""
    if len(row.messages) < 2 or "tool_calls" in row.messages[-1] or not row.messages[-1].get("weight", 1):
        return ""
    return row.messages[-1]["content"].strip()


def _can_be_matched(rows: list[Row]) -> bool:
    """Nearly all answers are short, or most are stock replies, which several rows have."""
    stock = sum(count for answer, count in Counter(map(_expected, rows)).items() if answer and count > 1)
    return stock > len(rows) / 2 or sum(map(_is_short, rows)) >= 0.9 * len(rows)


def _is_short(row: Row) -> bool:
    return 0 < len(_expected(row).encode()) <= SHORT_BYTES and len(_expected(row).split()) <= SHORT_WORDS


def _mark(model: Model, rows: list[Row], matching: bool, chats: GeneralChats | None, options: EvalOptions) -> _Marks:
    """With no `chats` to score for drift, the model writes them."""
    assistant, max_length = load(model, options)
    answers: dict[int, str] = {}

    def answer(indices: list[int]) -> None:
        asked = [i for i in dict.fromkeys(indices) if _expected(rows[i]) and i not in answers]
        shown = asked[: max(0, SAMPLES - len(answers))]
        answers.update(_answer(assistant, rows, asked if matching else shown, set(shown), options.max_tokens))

    scores = score(assistant, rows, max_length, then=answer)
    return _Marks(assistant.name, assistant.quant, scores, answers, GeneralChats.scored_by(assistant, chats))


def _answer(
    assistant: Assistant, rows: list[Row], asked: list[int], shown: set[int], most: int | None
) -> dict[int, str]:
    """Greedy answers. One that is only to be matched stops as soon as it is too long to match."""
    replies = {}
    for i in asked:
        prompt = assistant.encoder.prompt(rows[i].messages[:-1], rows[i].tools)
        expected = assistant.encoder.example(rows[i].messages, rows[i].tools).tokens[len(prompt) :]
        limit = max(len(expected) + 4, SAMPLE_TOKENS) if i in shown else len(expected) + 4
        if assistant.encoder.thinks:
            limit = most or assistant.encoder.with_room_to_think(limit)
        if (limit := min(limit, assistant.engine.context - len(prompt))) > 0:
            replies[i] = assistant.reply(prompt, Sampler(Sampling(temperature=0)), limit)
    return dict(zip(replies, map(str.strip, assistant.answers(list(replies.values()))), strict=True))


def _exact(rows: list[Row], answered: list[int], new: _Marks, old: _Marks | None) -> Metric:
    def hits(marks: _Marks) -> list[bool]:
        return [marks.answers[i] == _expected(rows[i]) for i in answered]

    return Metric.of_hits(hits(new), hits(old) if old else [])


def _perplexity(rows: list[Row], scored: list[int], new: _Marks, old: _Marks | None) -> Metric | None:
    """The end token is left out: a long file is cut into rows wherever they are full."""

    def unended(marks: _Marks) -> Scores:
        return {i: [*pieces[:-1], pieces[-1][:-1]] for i, pieces in marks.scores.items()}

    def raised(nats: Estimate) -> Estimate:
        return Estimate(*(None if value is None else math.exp(min(value, 700)) for value in astuple(nats)))  # type: ignore[arg-type]

    ours = unended(new)
    if not any(piece for i in scored for piece in ours[i]):
        return None
    nats = loss(rows, scored, ours, unended(old) if old else None)
    if not (nats.against and nats.change):
        return Metric(raised(nats.model))
    before, factor = raised(nats.against), raised(nats.change)
    change = (None if value is None else before.value * (value - 1) for value in astuple(factor))
    return Metric(raised(nats.model), before, Estimate(*change))  # type: ignore[arg-type]
