"""`tutelage eval`: chooses the evaluation that fits the model and the data, and runs it."""

import random
from collections.abc import Callable
from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.account import announce
from tutelage.data.questions import as_questions, task_of
from tutelage.data.reader import read
from tutelage.data.rows import Dataset, Row
from tutelage.data.split import prompt_key, sample
from tutelage.data.stages import STAGES
from tutelage.errors import UserError
from tutelage.evals.answers import evaluate_answers
from tutelage.evals.judge import evaluate_with_judge
from tutelage.evals.preferences import evaluate_preferences
from tutelage.evals.report import EvalReport
from tutelage.evals.reward_model import evaluate_reward_model
from tutelage.evals.rewards import evaluate_rewards
from tutelage.evals.tasks import evaluate_task
from tutelage.evals.teacher_kl import evaluate_teacher_kl
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate
from tutelage.methods.job import Data
from tutelage.options import EvalOptions
from tutelage.report.page import check_is_report, write_report

_BY_STAGE = {
    "dpo": evaluate_preferences,
    "kto": evaluate_preferences,
    "reward": evaluate_reward_model,
    "grpo": evaluate_rewards,
}


def evaluate(model: str | Path, data: Data, options: EvalOptions, reporter: Reporter) -> EvalReport:
    if report := options.report and Path(options.report).expanduser():
        check_is_report(report)
    verdict = _evaluate(model, data, options, reporter)
    if report:
        write_report(report, verdict)
    return verdict


def _evaluate(model: str | Path, data: Data, options: EvalOptions, reporter: Reporter) -> EvalReport:
    """Unless the options or the columns name a task, evaluate as the stage that would train on this data does."""
    stage = "grpo" if options.reward else "reward" if load_config(locate(model)).scalar else None
    if options.judge:
        rows = announce(read(data, "answer", reporter, **options.reading), reporter).rows
        rows, shots = _with_shots(rows, lambda row: row, options, lambda paths: _examples(paths, options, reporter))
        return evaluate_with_judge(model, rows, [row.answered() for row in shots], options, reporter)
    if not (stage or options.teacher) and (task := _task(data, options, reporter)):

        def questions(paths: Data) -> list:
            dataset = read(paths, "answer", reporter, **options.reading)
            found = as_questions(dataset, task)
            announce(dataset, reporter)
            return found

        return evaluate_task(
            model, task, *_with_shots(questions(data), lambda q: q.row, options, questions), options, reporter
        )

    dataset = read(data, stage, reporter, **options.reading)
    if stage is None:
        stage, dataset = _for_its_stage(data, dataset, options)
    if stage != "sft":
        if options.shots or options.teacher:
            raise UserError("--shots and --teacher need rows with example answers.")
        return _BY_STAGE[stage](
            model, sample(announce(dataset, reporter).rows, options.max_rows, options.seed), options, reporter
        )
    rows, shots = _with_shots(
        announce(dataset, reporter).rows, lambda row: row, options, lambda paths: _examples(paths, options, reporter)
    )
    if shots and any(row.text is not None for row in rows + shots):
        raise UserError("--shots needs conversations, not plain text.")
    return (
        evaluate_teacher_kl(model, rows, options, reporter)
        if options.teacher
        else evaluate_answers(model, rows, options, reporter, shots)
    )


def _task(data: Data, options: EvalOptions, reporter: Reporter) -> str | None:
    if options.task != "auto":
        return None if options.task == "answers" else options.task
    try:
        return task_of(read(data, "answer", reporter, **options.reading).rows)
    except UserError:  # such as rankings of plain texts, which have no prompts
        return None


def _examples(paths: Data, options: EvalOptions, reporter: Reporter) -> list[Row]:
    return read(paths, "sft", reporter, **options.reading).rows


def _for_its_stage(data: Data, dataset: Dataset, options: EvalOptions) -> tuple[str, Dataset]:
    if (kind := dataset.rows[0].kind) == "prompt":
        raise UserError("These prompts have no answers. Name a --reward or a --judge for the model's, or --columns.")
    mixed = any(row.kind != kind for row in dataset.rows)
    return STAGES[kind][0], read(data, STAGES[kind][0], **options.reading) if mixed else dataset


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
