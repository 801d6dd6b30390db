"""Supervised fine-tuning: minimise -log p(answer | conversation so far), averaged over the answers' tokens."""

import math
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tutelage.batch import Batch, common_length
from tutelage.console import Reporter, count
from tutelage.data.question_spans import QuestionMarker
from tutelage.data.rows import Row
from tutelage.data.task_kind import TaskKind, structured_outputs, task_kind
from tutelage.distributed import world
from tutelage.distributed.launch import on_ranks
from tutelage.distributed.placement import Objective
from tutelage.engine.llm import LLM
from tutelage.engine.ngram_draft import NgramDraft
from tutelage.errors import UserError
from tutelage.evals.answers import evaluate_answers
from tutelage.evals.calibration import calibrate
from tutelage.evals.report import EvalReport
from tutelage.methods.general_rows import SMALL_TALK, exchange, off_topic_prompts, replayed, small_talk
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.mixture import Mixture
from tutelage.methods.reading import sft_on_documents
from tutelage.methods.reply_loss import reply_loss
from tutelage.methods.stages import SFT, Data
from tutelage.models.transformer import Transformer
from tutelage.options import EvalOptions, LoadOptions, SftOptions
from tutelage.train.folder import latest_record
from tutelage.train.logprobs import negative_log_likelihood, target_logprobs

REPLAY = 0.25  # general rows for each of the user's
MAX_REPLAYED = 200  # answers that the starting model writes, which takes time
# Accuracy goes on rising long after the held-out loss has turned up. So a task with right answers trains for longer.
MAX_EPOCHS, TOKENS_TO_SEE = 10, 250_000
SCORED_TOKENS = 8
FEW_ROWS = 500  # a task with right answers and no more rows than this has them made to go further
RECOMBINE = 0.6
_ASSISTANTS = "stock replies", "tool calls", "free text"  # which people also talk to about other things


def negative_likelihood(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
    """Minus the chance of writing each answer exactly. Unlike its logarithm, no one confident mistake sways it.

    A long answer is scaled to `SCORED_TOKENS`, since its own chance would round to 0 at every step.
    """
    answers = batch.by_example(target_logprobs(model, batch))
    logprobs = torch.stack([answer.mean() * min(len(answer), SCORED_TOKENS) for answer in answers])
    return -logprobs.exp().sum(), len(answers)


@on_ranks
def sft(data: Data, options: SftOptions, reporter: Reporter) -> Result:
    if options.teacher or options.documents:
        return sft_on_documents(data, options, reporter)
    job = Job(SFT, data, options, reporter)
    if options.decline and not job.chats:
        raise UserError("--decline is an answer, so it needs rows of questions and answers, not plain text.")
    job.encode(job.original.for_training(job.chats, options.system))
    kind = task_kind(job.train.distinct_rows())
    if world.from_leader(partial(_resumes_a_run_without_kinds, job)):
        kind, job.options = "free text", replace(job.options, replay=0)
    elif job.chats:
        reporter.say(f"The task: {kind}.")
    else:
        reporter.say("Plain text teaches a style, and few facts. To answer questions from documents, add --teacher.")
    job.plan(len(job.train.groups()), len(job.held.examples), **task_defaults(job, kind))
    if kind == "tool calls" or options.decline or not job.options.replay:  # or else it also answers general questions
        declined = [options.decline.strip()] if options.decline else []
        job.model = replace(job.model, structured_outputs=structured_outputs(job.train.distinct_rows(), *declined))

    def train() -> Weights:
        job.folder.update(task=kind)
        if job.chats and world.is_main_process():  # which alone saves the model
            job.model = replace(job.model, ngrams=NgramDraft.fit(job.train.examples).ngrams)
        general = world.from_leader(partial(_general_rows, job, kind))
        marker, loss = _objective(job, kind, general)
        joins = bool(general) and kind in _ASSISTANTS and not job.encoder.thinks
        mixture = Mixture(job, general, marker, joins=joins)
        criterion = None if kind == "free text" else negative_likelihood
        # The held-out rows are all in scope, so they would choose the step that declines least.
        earliest = job.schedule.steps if options.decline else 0
        return job.fit(job.model.trainable(), loss, mixture.take, lambda: job.held.examples, criterion, earliest)

    def evaluate(model: Path, rows: list[Row], comparison: EvalOptions, reporter: Reporter) -> EvalReport:
        if "choice" in (job.model.structured_outputs or {}):
            calibrate(model, rows, LoadOptions(device=options.device), reporter)
        verdict = evaluate_answers(model, rows, comparison, reporter, training=job.train.distinct_rows())
        return replace(verdict, trained_loss=job.folder.record["best_loss"])

    return job.run(train, evaluate)


def _resumes_a_run_without_kinds(job: Job[SftOptions]) -> bool:
    """Version 0.2 trained every task as free text, with no replay. Its runs go on as they began."""
    earlier = latest_record(job.folder.out).get("options") if job.options.resume else None
    return bool(earlier and "replay" not in earlier)


def task_defaults(job: Job[SftOptions], kind: TaskKind) -> dict[str, Any]:
    options, defaults = job.options, dict[str, Any]()
    if options.replay is None:
        remembers = kind in _ASSISTANTS and job.chats and job.original.template and job.original.has_turn_end_token
        defaults["replay"] = REPLAY if remembers or options.decline else 0.0
    if kind != "free text" and not (options.epochs or options.steps):
        rows = [example.tokens for example in job.train.examples]
        tokens = sum(map(len, rows)) - len(rows) * common_length(min(rows), max(rows))  # the shared prefix is free
        defaults["epochs"] = max(SFT.epochs(len(job.train.groups())), min(MAX_EPOCHS, TOKENS_TO_SEE // max(1, tokens)))
    is_few = kind != "free text" and len(job.train_rows) + len(job.held_rows) <= FEW_ROWS
    if is_few and options.patience is None:
        defaults["patience"] = 0  # a few dozen held-out rows stall by chance, while the rate is still high
    if options.recombine is None:
        defaults["recombine"] = RECOMBINE if is_few and kind != "labels" else 0.0
    return defaults


def _objective(job: Job[SftOptions], kind: TaskKind, general: list[Row]) -> tuple[QuestionMarker | None, Objective]:
    """The loss, and what marks the questions that it needs."""
    if kind != "stock replies":
        return None, negative_log_likelihood
    fixed = [row for row in general if row.messages[-1]["content"] in (job.options.decline, *SMALL_TALK.values())]
    marker = QuestionMarker([*job.train.distinct_rows(), *fixed], job.encoder.tokenizer)
    return marker, reply_loss(job.train.examples, len(marker.classes))


def _general_rows(job: Job[SftOptions], kind: TaskKind) -> list[Row]:
    options = job.options
    if not (wanted := math.ceil((options.replay or 0) * options.batch_size * job.schedule.steps)):
        return []
    prompts = off_topic_prompts(job.train_rows, wanted if options.decline else min(wanted, MAX_REPLAYED), options.seed)
    chats = job.original.template and job.original.has_turn_end_token
    rows = small_talk(job.train_rows, len(prompts) // 10, options.seed) if chats and kind in _ASSISTANTS else []
    if options.decline:
        rows += [exchange(prompt, options.decline) for prompt in prompts]
    else:
        rows += replayed(LLM(job.source, LoadOptions(device=options.device), job.reporter), job.encoder, prompts)
    how = "declined" if options.decline else "answered by the starting model, so that it keeps what it knew"
    job.reporter.say(f"Mixed in: {count(len(prompts), 'general prompt')}, {how}.")
    return random.Random(options.seed).sample(rows, len(rows))
