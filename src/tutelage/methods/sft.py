"""Supervised fine-tuning: minimise -log p(answer | conversation so far), averaged over the answers' tokens."""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tutelage.batch import Example
from tutelage.console import Reporter
from tutelage.data.augment import APP_PROMPTS, system_prompt, with_system_prompt, with_typos
from tutelage.data.rows import Row
from tutelage.distributed.launch import on_ranks
from tutelage.evals.report import EvalReport
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.stages import SFT, Data
from tutelage.options import EvalOptions, SftOptions
from tutelage.train.logprobs import negative_log_likelihood


@on_ranks
def sft(data: Data, options: SftOptions, reporter: Reporter) -> Result:
    job = Job(SFT, data, options, reporter)
    job.encode(job.original.for_training(job.chats, options.system))
    groups = job.train.groups()
    job.plan(len(groups), len(job.held.examples))
    # Where rows have different system prompts, their answers may depend on them.
    vary_system = len({system_prompt(row.messages) for row in job.train_rows if row.messages}) == 1

    def take(step: int) -> list[Example]:
        return list(_augmented(job, job.schedule.take(groups, step), step, vary_system))

    def train() -> Weights:
        return job.fit(job.model.trainable(), negative_log_likelihood, take, lambda: job.held.examples)

    def evaluate(model: Path, rows: list[Row], comparison: EvalOptions, reporter: Reporter) -> EvalReport:
        return replace(SFT.evaluate(model, rows, comparison, reporter), trained_loss=job.folder.record["best_loss"])

    return job.run(train, evaluate)


def _augmented(job: Job[SftOptions], groups: list[list[int]], step: int, vary_system: bool) -> Iterator[Example]:
    """Every other step has a system prompt like an app's, or the model would learn its task under one prompt only.

    A step's rows all get the same one, so that it is still computed once.
    """
    generator = random.Random(f"{job.options.seed} {step}")
    system = generator.choice(APP_PROMPTS) if vary_system and step % 2 else None
    for group in groups:
        row, clean = job.train.rows[group[0]], [job.train.examples[index] for index in group]
        messages = with_typos(row.messages, generator) if job.options.augment else row.messages
        messages = with_system_prompt(messages, system) if messages and system else messages
        varied = clean if messages == row.messages else job.encoder.examples(messages, row.tools, limit=job.max_length)
        yield from varied if all(len(example.tokens) <= job.max_length for example in varied) else clean
