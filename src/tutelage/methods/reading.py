"""`sft` on documents. A small model learns facts badly and reading well, so it is taught to read retrieved passages."""

import hashlib
import math
import random
from dataclasses import replace
from functools import partial
from pathlib import Path

from tutelage.batch import Example
from tutelage.console import Reporter, count
from tutelage.data.account import announce
from tutelage.data.output import writer_for
from tutelage.data.reader import read
from tutelage.data.rows import Row
from tutelage.data.split import sample
from tutelage.data.task_kind import final_answer
from tutelage.distributed import world
from tutelage.documents.files import is_document
from tutelage.documents.index import RETRIEVED, Index
from tutelage.documents.prompt import with_passages
from tutelage.documents.spans import contains
from tutelage.errors import UserError
from tutelage.evals.documents import evaluate_reading
from tutelage.evals.report import EvalReport
from tutelage.formats.files import atomic_write, locked
from tutelage.formats.hub import locate
from tutelage.formats.private import make_private_folder
from tutelage.methods.job import Job, Result, Rows, Weights, open_folder
from tutelage.methods.questions import Question, write_questions
from tutelage.methods.reading_rows import Steps, verdict_rows
from tutelage.methods.stages import SFT, Data
from tutelage.methods.writer import Writer
from tutelage.options import EvalOptions, SftOptions
from tutelage.train.logprobs import negative_log_likelihood

READING = replace(SFT, lr=5e-4)  # a small teacher's rows are noisy, and a step's rows are all alike
BATCH_FACTOR = 2  # a step's rows share their passages, so more of them cost little
EPOCHS, MIN_STEPS, MAX_STEPS = 4, 60, 200
HELD_OUT = 40  # questions, at most
HELD_OUT_STEPS = 2  # steps' worth of rows, for the loss curve


def sft_on_documents(data: Data, options: SftOptions, reporter: Reporter) -> Result:
    if not data:
        raise UserError("No data file was given. Name one, such as handbook.pdf.")
    if options.teacher and (others := [path for path in data if not is_document(path)]):
        raise UserError(
            f"--teacher writes questions on documents, and {others[0]} is not one. "
            "For new wordings of your rows, run `tutelage generate` first."
        )
    options = replace(options, batch_size=BATCH_FACTOR * options.batch_size)
    folder = open_folder(options, options.model, reporter)  # a mistake in these must not wait for the teacher
    locate(options.model)
    index = Index(options.documents or data, reporter, options.encoding)
    index.freeze()
    if options.teacher:
        questions = world.from_leader(partial(_written, index, folder.out, options, reporter))
    else:
        questions = _given(data, index, options, reporter)
    train, held = _split(questions, options, reporter)
    unseen = {question.passage.text for question in held}
    teaching = Steps(train, {own for own in index.passages if own.text not in unseen}, index, options)
    per_epoch = math.ceil(len(train) / options.batch_size)
    steps = options.steps or (options.epochs or 0) * per_epoch or min(MAX_STEPS, max(MIN_STEPS, EPOCHS * per_epoch))
    train_rows = [row for step in range(steps) for row in teaching.rows(step)]
    testing = Steps(held, set(index.passages), index, options)
    held_rows = [row for step in range(HELD_OUT_STEPS * bool(held)) for row in testing.rows(step)]
    reporter.say(f"Questions: {len(train):,} to train on, and {len(held):,} on {count(len(unseen), 'unseen passage')}.")

    digest = hashlib.sha256(repr([index.passages, questions]).encode()).hexdigest()
    inputs = {"data": {", ".join(map(str, [*data, *options.documents])): digest}, "eval_data": {}}
    job = Job(READING, Rows(train_rows, held_rows, inputs), options, reporter)
    job.encode(job.original.for_training(True, options.system))
    groups = job.train.groups()
    job.plan(len(groups), len(job.held.examples), steps=steps, epochs=None, patience=0)

    def fit() -> Weights:
        job.folder.update(reads_documents=True)

        def take(step: int) -> list[Example]:
            places = range((step - 1) * options.batch_size, step * options.batch_size)
            return [job.train.examples[i] for place in places for i in groups[place % len(groups)]]

        # The few rows of the curve cannot tell which step is best, so the last is kept.
        return job.fit(job.model.trainable(), negative_log_likelihood, take, lambda: job.held.examples, earliest=steps)

    def evaluate(model: Path, _: list[Row], comparison: EvalOptions, reporter: Reporter) -> EvalReport:
        asked = []
        for text, answer, found in verdict_rows(held, index):
            prompt = [{"role": "user", "content": with_passages(text, found)}]
            asked.append((Row(text, prompt, None, None, {}, expected=answer), found))
        return evaluate_reading(model, asked, comparison, reporter)

    return job.run(fit, evaluate)


def _written(index: Index, out: Path, options: SftOptions, reporter: Reporter) -> list[Question]:
    """The teacher's answers outlast the run, so that another one on the same documents need not wait for them."""
    folder = make_private_folder(out) / "generated"
    with locked(out, folder / ".lock", keep=False):
        writer = Writer(options, folder / "answers.jsonl", reporter)
        questions = write_questions(index.passages, writer, options.max_rows, options.seed)
        with atomic_write(path := folder / "rows.jsonl") as partial_file:
            writer_for(path)(partial_file, [own.record(writer.name) for own in questions])
    reporter.say(f"The model-written questions are in {path}.")
    return questions


def _given(data: Data, index: Index, options: SftOptions, reporter: Reporter) -> list[Question]:
    """A row's passage is the one in its `passage` column, or else the best one found that holds its answer."""
    rows = announce(read(data, ("answer",), reporter, **options.reading), reporter).rows
    by_text, questions = {passage.text: passage for passage in index.passages}, []
    for row in (rows := sample(rows, options.max_rows, options.seed)):
        if not (answer := final_answer(row)):
            continue
        text, named = row.prompt[-1]["content"], by_text.get(str(row.record.get("passage")))
        found = [named] if named else index.search(f"{text}\n{answer}", 3 * RETRIEVED)
        if passage := next((own for own in found if contains(own.text, answer)), None):
            questions.append(Question(text, answer, passage))
    if not questions:
        raise UserError("No row's answer stands word for word in the documents. Have questions written: add --teacher.")
    if lost := len(rows) - len(questions):
        reporter.say(f"Left out: {count(lost, 'row')} whose answer was not found word for word in the documents.")
    return questions


def _split(questions: list[Question], options: SftOptions, reporter: Reporter) -> tuple[list[Question], list[Question]]:
    """Whole passages are held out: enough for a tenth of the questions or --eval-rows, and at most half of them."""
    generator = random.Random(options.seed)
    wanted = min(HELD_OUT, max(2, len(questions) // 10)) if options.eval_rows is None else options.eval_rows
    texts, held = list(dict.fromkeys(question.passage.text for question in questions)), list[Question]()
    for text in generator.sample(texts, len(texts) // 2):  # by text, since two documents may share a passage
        if len(held) < wanted:
            held += [question for question in questions if question.passage.text == text]
    if wanted and not held:
        reporter.say("The questions are all on one passage, which cannot be held out, so there will be no verdict.")
    unseen = {question.passage.text for question in held}
    return [own for own in questions if own.passage.text not in unseen], sample(held, wanted, options.seed)
