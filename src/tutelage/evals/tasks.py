"""Tasks that have right answers: multiple choice, the last word of a passage, and a final number.

The first two are scored on plain text, with no template, as their published results are.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tutelage.batch import Example
from tutelage.data.questions import Question
from tutelage.engine.assistant import Assistant
from tutelage.engine.speakers import Local
from tutelage.evals.marks import SAMPLES, chunks, load, shown_as, with_shots
from tutelage.evals.verdict import Metric, Sample, Verdict
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.checks import same_number

NUMBER_TOKENS = 256


@dataclass(frozen=True)
class _Result:
    hits: dict[str, bool]  # by the name of the metric
    said: str


Task = Callable[[Assistant, list[Question], list[Question], EvalOptions], list[_Result]]


def judge_task(
    model: Model, task: str, questions: list[Question], shots: list[Question], options: EvalOptions
) -> Verdict:
    def run(of: Model, examples: list[Question]) -> tuple[Verdict, list[_Result]]:
        assistant, results = load(of, options)[0], []
        for chunk in chunks(len(questions), assistant.engine):
            results += _TASKS[task](assistant, questions[chunk], examples, options)
        return Verdict(shown_as(assistant.name, examples), None, assistant.quant, len(questions)), results

    verdict, new = run(model, [])
    other, old = run(options.against, shots) if options.against else (None, [])
    metrics = {name: Metric.of_hits(*([r.hits[name] for r in side] for side in (new, old))) for name in new[0].hits}
    samples = [
        Sample(question.text, question.right, new[i].said, old[i].said if old else None)
        for i, question in enumerate(questions[:SAMPLES])
    ]
    return replace(verdict, against=other and other.model, samples=samples, **metrics)  # type: ignore[arg-type]


def _marks(
    assistant: Assistant, questions: list[Question], shots: list[Question]
) -> list[list[list[tuple[float, bool]]]]:
    """For each question, for each choice, its tokens' marks. An opening that is too long loses its start."""
    encoder, context = assistant.encoder.without_template(), assistant.engine.context
    lead, examples = "".join(f"{shot.text}{shot.spaced(shot.right)}\n\n" for shot in shots), []
    for question in questions:
        opening = encoder.opening([{"role": "user", "content": lead + question.text}])
        for ending in encoder.endings(lead + question.text, list(map(question.spaced, question.choices))):
            tokens = (opening + ending)[-context:]
            examples.append(Example(tokens, list(range(max(1, len(tokens) - len(ending)), len(tokens)))))
    marks = iter(assistant.engine.mark(examples))
    return [[next(marks) for _ in question.choices] for question in questions]


def _choice(assistant: Assistant, questions: list[Question], shots: list[Question], _: EvalOptions) -> list[_Result]:
    results = []
    for question, marks in zip(questions, _marks(assistant, questions, shots), strict=True):
        totals = {
            choice: sum(logprob for logprob, _ in own) for choice, own in zip(question.choices, marks, strict=True)
        }
        likeliest, by_length = max(totals, key=totals.__getitem__), max(totals, key=lambda c: totals[c] / len(c))
        results.append(
            _Result({"choice": likeliest == question.right, "choice_by_length": by_length == question.right}, likeliest)
        )
    return results


def _last_word(assistant: Assistant, questions: list[Question], shots: list[Question], _: EvalOptions) -> list[_Result]:
    hits = [all(likeliest for _, likeliest in own) for [own] in _marks(assistant, questions, shots)]
    return [
        _Result({"last_word": hit}, q.right if hit else "(another word)")
        for q, hit in zip(questions, hits, strict=True)
    ]


def _number(
    assistant: Assistant, questions: list[Question], shots: list[Question], options: EvalOptions
) -> list[_Result]:
    examples = [shot.row.answered() for shot in shots]
    rows = [with_shots(question.row, examples) for question in questions]
    limit = options.max_tokens or assistant.encoder.with_room_to_think(NUMBER_TOKENS)
    answers = Local(assistant).answer(rows, limit, 0, [0] * len(rows))
    return [
        _Result({"number": same_number(answer.text, question.right)}, answer.text)
        for question, answer in zip(questions, answers, strict=True)
    ]


_TASKS: dict[str, Task] = {"choice": _choice, "last-word": _last_word, "number": _number}
