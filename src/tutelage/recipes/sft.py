"""Supervised fine-tuning: minimise -log p(answer | conversation so far), averaged over the answers' tokens."""

import random
from dataclasses import replace
from pathlib import Path

from tutelage.batch import Example
from tutelage.data.noise import with_typos
from tutelage.data.rows import Row
from tutelage.evals.answers import evaluate_answers
from tutelage.evals.report import EvalReport
from tutelage.options import EvalOptions, SftOptions
from tutelage.parallel.launch import on_ranks
from tutelage.recipes.job import Data, Job, Result
from tutelage.train.fit import fit
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.plan import Schedule


@on_ranks
def sft(data: Data, options: SftOptions) -> Result:
    job = Job("sft", data, options)
    job.encode(job.original.for_training(any(row.messages for row in job.train_rows), options.system))
    groups = job.train.groups()
    student, schedule = job.decide(len(groups)), Schedule(len(groups), len(job.held.examples), job.options)

    def take(step: int) -> list[Example]:
        noise = random.Random(f"{options.seed} {step}") if options.augment else None
        return [example for group in schedule.take(groups, step) for example in _examples(job, group, noise)]

    def train() -> None:
        weights = fit(
            student.trainable(),
            negative_log_likelihood,
            take,
            lambda: job.held.examples,
            schedule,
            job.folder,
            job.options,
        ).result()
        student.save(job.folder.path, weights)

    def evaluate(model: Path, rows: list[Row], comparison: EvalOptions) -> EvalReport:
        return replace(evaluate_answers(model, rows, comparison), trained_loss=job.folder.record["best_loss"])

    return job.complete(train, evaluate)


def _examples(job: Job, group: list[int], noise: random.Random | None) -> list[Example]:
    row, clean = job.train.rows[group[0]], [job.train.examples[index] for index in group]
    if noise is None or not row.messages:
        return clean
    noisy = job.encoder.examples(with_typos(row.messages, noise), row.tools)
    return noisy if all(len(example.tokens) <= job.max_length for example in noisy) else clean
