"""A reward model (Ouyang et al., 2022): a scalar head, trained so that the better answer has the higher score."""

import random
import statistics
from functools import partial
from typing import Any

from torch import Tensor

from tutelage.batch import Batch
from tutelage.console import Reporter
from tutelage.data.examples import encode_for_scoring
from tutelage.distributed.launch import on_ranks
from tutelage.evals.reward_model import evaluate_reward_model
from tutelage.methods.job import Data, Job, Result
from tutelage.models.packed import target_scores
from tutelage.models.transformer import Transformer
from tutelage.options import TrainOptions
from tutelage.train.fit import fit
from tutelage.train.plan import Schedule
from tutelage.train.preferences import ranking_loss
from tutelage.train.trainer import measure

CENTRING_ROWS = 64


def reward_loss(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
    return ranking_loss(target_scores(model, batch), batch)


@on_ranks
def reward(data: Data, options: TrainOptions, reporter: Reporter) -> Result:
    job = Job("reward", data, options, reporter)
    chats = any(row.messages for row in job.train_rows)  # one that has seen only plain text must be given that
    job.encode(
        job.original.with_system(options.system) if chats else job.original.without_template(), encode_for_scoring
    )
    rankings, unseen = job.train.by_row(), job.held.by_row()
    student = job.plan(len(rankings))
    schedule = Schedule(len(rankings), len(unseen), job.options)

    def train() -> tuple[dict[str, Tensor], float]:
        model, take = student.trainable(), partial(schedule.take, rankings)
        weights = fit(model, reward_loss, take, lambda: unseen, schedule, job.folder, job.options).result()
        # The loss sees only differences, so the level of the scores is arbitrary until it is measured.
        some = random.Random(options.seed).sample(rankings, min(len(rankings), CENTRING_ROWS))
        return weights, statistics.fmean(score for [score] in measure(model, some, target_scores))

    def train_and_save() -> None:
        weights, shift = train()
        student.save(job.folder.path, weights, reward_shift=shift, **_for_transformers(job))

    return job.run(train_and_save, evaluate_reward_model)


def _for_transformers(job: Job) -> dict[str, Any]:
    """transformers reads the score at the last token that is not padding, so padding may not be what ends an answer."""
    tokenizer, last = job.encoder.tokenizer, job.train.examples[0].inputs[-1]
    spellings = [tokenizer.settings.get("pad_token"), tokenizer.settings["eos_token"], *tokenizer.special]
    padding = next((tokenizer.added[text] for text in spellings if text and tokenizer.added[text] != last), None)
    if padding is not None:
        tokenizer.settings["pad_token"] = tokenizer.spelling(padding)
    return {"pad_token_id": padding, "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
