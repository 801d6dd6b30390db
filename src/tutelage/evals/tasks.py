"""Tasks that have right answers: multiple choice, the last word of a passage, and a final number.

The first two are scored on plain text, with no template, as their published results are.
"""

from collections.abc import Callable, Iterator, Sequence

from tutelage.batch import Example
from tutelage.console import Reporter
from tutelage.data.questions import Question
from tutelage.engine.clients import LocalClient
from tutelage.engine.llm import LLM
from tutelage.engine.scoring import Loglikelihood
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Sample
from tutelage.evals.runner import chunks, run_models, with_shots
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.verifiers import same_number

NUMBER_TOKENS = 256


def evaluate_task(
    model: Model, task: str, questions: list[Question], shots: list[Question], options: EvalOptions, reporter: Reporter
) -> EvalReport:
    def predict(llm: LLM, examples: Sequence[Question]) -> Outputs:
        parts = (questions[chunk] for chunk in chunks(len(questions), reporter, llm.engine))
        return dict(enumerate(output for part in parts for output in _TASKS[task](llm, part, examples, options)))

    rows = [question.row for question in questions]
    return EvalReport.of(task, run_models(model, rows, options, reporter, predict, shots, with_drift=False))


def _output(question: Question, answer: str, **hits: float) -> Output:
    return Output(sample=Sample(question.text, question.right, answer), values=hits)


def _score_choices(llm: LLM, questions: list[Question], shots: Sequence[Question]) -> list[list[Loglikelihood]]:
    """For each question, each choice's log-likelihood. Long prompts are cut on the left."""
    encoder, max_seq_len = llm.encoder.without_template(), llm.engine.max_seq_len
    lead, examples = "".join(f"{shot.text}{shot.spaced(shot.right)}\n\n" for shot in shots), []
    for question in questions:
        opening = encoder.opening([{"role": "user", "content": lead + question.text}])
        for ending in encoder.endings(lead + question.text, list(map(question.spaced, question.choices))):
            tokens = (opening + ending)[-max_seq_len:]
            examples.append(Example(tokens, list(range(max(1, len(tokens) - len(ending)), len(tokens)))))
    scored = iter(llm.engine.loglikelihood(examples))
    return [[next(scored) for _ in question.choices] for question in questions]


def _choice(llm: LLM, questions: list[Question], shots: Sequence[Question], _: object) -> Iterator[Output]:
    for question, scored in zip(questions, _score_choices(llm, questions, shots), strict=True):
        totals = {choice: sum(p for p, _ in tokens) for choice, tokens in zip(question.choices, scored, strict=True)}
        best, by_length = max(totals, key=totals.__getitem__), max(totals, key=lambda c: totals[c] / len(c))
        yield _output(question, best, choice=best == question.right, choice_by_length=by_length == question.right)


def _last_word(llm: LLM, questions: list[Question], shots: Sequence[Question], _: object) -> Iterator[Output]:
    for question, [tokens] in zip(questions, _score_choices(llm, questions, shots), strict=True):
        hit = all(is_greedy for _, is_greedy in tokens)
        yield _output(question, question.right if hit else "(another word)", last_word=hit)


def _number(llm: LLM, questions: list[Question], shots: Sequence[Question], options: EvalOptions) -> Iterator[Output]:
    examples = [shot.row.answered() for shot in shots]
    rows = [with_shots(question.row, examples) for question in questions]
    limit = options.max_tokens or llm.encoder.with_thinking_budget(NUMBER_TOKENS)
    answers = LocalClient(llm).answer(rows, limit, 0, [0] * len(rows))
    for question, answer in zip(questions, answers, strict=True):
        yield _output(question, answer.text, number=same_number(answer.text, question.right))


_TASKS: dict[str, Callable[..., Iterator[Output]]] = {"choice": _choice, "last-word": _last_word, "number": _number}
