"""A reward model (Ouyang et al., 2022): a scalar head r, with the loss -log sigmoid(r_better - r_worse)."""

import random
import statistics
from functools import partial
from typing import Any

from torch import Tensor

from tutelage.batch import Batch
from tutelage.console import Reporter
from tutelage.data.examples import encode_for_scoring
from tutelage.distributed.launch import on_ranks
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.stages import REWARD, Data
from tutelage.models.packed import target_scores
from tutelage.models.transformer import Transformer
from tutelage.options import TrainOptions
from tutelage.train.preferences import ranking_loss
from tutelage.train.trainer import measure

CENTRING_ROWS = 64


def reward_loss(model: Transformer, batch: Batch) -> tuple[Tensor, int]:
    return ranking_loss(target_scores(model, batch), batch)


@on_ranks
def reward(data: Data, options: TrainOptions, reporter: Reporter) -> Result:
    job = Job(REWARD, data, options, reporter)
    # A model that has seen only plain text must be given plain text when it scores.
    encoder = job.original.with_system(options.system) if job.chats else job.original.without_template()
    job.encode(encoder, encode_for_scoring)
    rankings, held = job.train.by_row(), job.held.by_row()
    job.plan(len(rankings), len(held))

    def train() -> Weights:
        model = job.model.trainable()
        weights = job.fit(model, reward_loss, partial(job.schedule.take, rankings), lambda: held)
        # The loss sees only differences, so the level of the scores is arbitrary until it is measured.
        some = random.Random(options.seed).sample(rankings, min(len(rankings), CENTRING_ROWS))
        shift = statistics.fmean(score for [score] in measure(model, some, target_scores))
        job.extra_config = {"reward_shift": shift} | _for_transformers(job)
        return weights

    return job.run(train)


def _for_transformers(job: Job) -> dict[str, Any]:
    """transformers reads the score at the last token that is not padding, so padding may not be what ends an answer."""
    tokenizer, last = job.encoder.tokenizer, job.train.examples[0].inputs[-1]
    spellings = [tokenizer.settings.get("pad_token"), tokenizer.settings["eos_token"], *tokenizer.special]
    padding = next((tokenizer.added[text] for text in spellings if text and tokenizer.added[text] != last), None)
    if padding is not None:
        tokenizer.settings["pad_token"] = tokenizer.spelling(padding)
    return {"pad_token_id": padding, "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
