"""`tutelage eval`: chooses the evaluation that fits the model and the data, and runs it."""

import random
from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.account import announce
from tutelage.data.questions import Question, as_questions, task_of
from tutelage.data.reader import read
from tutelage.data.rows import Dataset, Kind, Row
from tutelage.data.split import prompt_key, sample
from tutelage.data.stages import ANSWERS, PROMPTS
from tutelage.documents.prompt import open_index
from tutelage.errors import UserError
from tutelage.evals.answers import evaluate_answers
from tutelage.evals.documents import evaluate_with_documents
from tutelage.evals.judge import evaluate_with_judge
from tutelage.evals.report import EvalReport
from tutelage.evals.tasks import evaluate_task
from tutelage.evals.teacher_kl import evaluate_teacher_kl
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate
from tutelage.methods.stages import GRPO, REWARD, SUPERVISED, Data
from tutelage.options import EvalOptions
from tutelage.report.page import check_is_report, write_report


def evaluate(
    model: str | Path, data: Data, options: EvalOptions, reporter: Reporter, seen: Container[str] = ()
) -> EvalReport:
    """Rows whose `prompt_key` is in `seen` are left out."""
    if report := options.report and Path(options.report).expanduser():
        check_is_report(report)
    result = _evaluate(model, data, options, reporter, seen)
    if report:
        write_report(report, result)
    return result


def _evaluate(
    model: str | Path, data: Data, options: EvalOptions, reporter: Reporter, seen: Container[str]
) -> EvalReport:
    """Unless the options or the columns name a task, evaluate as the stage that would train on this data does."""

    def dataset(paths: Data, kinds: tuple[Kind, ...]) -> Dataset:
        found = read(paths, kinds, reporter, **options.reading)
        return replace(found, rows=[row for row in found.rows if prompt_key(row) not in seen])

    def with_shots(found: Dataset) -> tuple[list[Row], list[Row]]:
        rows = announce(found, reporter).rows
        return _with_shots(rows, lambda row: row, options, lambda paths: dataset(paths, ANSWERS).rows)

    if index := open_index(options.documents, [locate(model)], reporter):
        return evaluate_with_documents(model, announce(dataset(data, PROMPTS), reporter).rows, index, options, reporter)
    stage = GRPO if options.reward else REWARD if load_config(locate(model)).scalar else None
    if options.judge:
        rows, shots = with_shots(dataset(data, PROMPTS))
        return evaluate_with_judge(model, rows, [row.answered() for row in shots], options, reporter)
    if not (stage or options.teacher) and (task := _task(options, lambda: dataset(data, PROMPTS))):

        def questions(paths: Data) -> list[Question]:
            asked = as_questions(found := dataset(paths, PROMPTS), task)
            announce(found, reporter)
            return asked

        asked, examples = _with_shots(questions(data), lambda question: question.row, options, questions)
        return evaluate_task(model, task, asked, examples, options, reporter)

    found = dataset(data, stage.kinds if stage else ())
    if stage is None:
        if (kind := found.rows[0].kind) == "prompt":
            raise UserError(
                "These prompts have no answers. Name a --reward or a --judge for the model's, or --columns."
            )
        [stage] = (each for each in SUPERVISED if kind in each.kinds)
        found = dataset(data, stage.kinds) if any(row.kind != kind for row in found.rows) else found
    if (options.shots or options.teacher or options.train_data) and stage.kinds != ANSWERS:
        raise UserError("--shots, --teacher and --train-data need rows with example answers.")
    rows, shots = with_shots(found)
    if shots and any(row.text is not None for row in rows + shots):
        raise UserError("--shots needs conversations, not plain text.")
    if stage.kinds != ANSWERS:
        return stage.evaluate(model, rows, options, reporter)
    training = dataset([options.train_data], ANSWERS).rows if options.train_data else []
    if options.teacher:
        return evaluate_teacher_kl(model, rows, options, reporter, training)
    return evaluate_answers(model, rows, options, reporter, shots, training)


def _task(options: EvalOptions, prompts: Callable[[], Dataset]) -> str | None:
    if options.task != "auto":
        return None if options.task == "answers" else options.task
    try:
        return task_of(prompts().rows)
    except UserError:  # such as rankings of plain texts, which have no prompts
        return None


def _with_shots[T](
    items: list[T], row_of: Callable[[T], Row], options: EvalOptions, load: Callable[[Data], list[T]]
) -> tuple[list[T], list[T]]:
    """The items to ask, and the examples. No item shares its prompt with an example."""
    pool = load([options.shots_from]) if options.shots and options.shots_from else items
    if options.shots > len(pool):
        raise UserError(
            f"--shots {options.shots} is more than the {len(pool):,} rows that there are to take them from."
        )
    shots = random.Random(options.seed).sample(pool, options.shots)
    shown = {prompt_key(row_of(shot)) for shot in shots}
    if not (rest := [item for item in items if not shown or prompt_key(row_of(item)) not in shown]):
        raise UserError(
            "The examples leave no row to ask. Lower --shots, or take them from another file with --shots-from."
        )
    return sample(rest, options.max_rows, options.seed), shots
