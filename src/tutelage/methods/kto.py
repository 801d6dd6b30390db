"""KTO (Ethayarajh et al., 2024): learning from thumbs, with no pairs.

With r = log(p / p_reference), a good answer's loss is 1 - sigmoid(beta (r - z)) and a bad one's is
1 - sigmoid(beta (z - r)). z stands for the KL from the reference: the mean r of answers given to the wrong prompts.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tutelage.batch import Batch, Example
from tutelage.console import Reporter
from tutelage.data.examples import Encoded
from tutelage.distributed.launch import on_ranks
from tutelage.distributed.placement import Placement
from tutelage.errors import UserError
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.stages import KTO, Data
from tutelage.models.transformer import Transformer
from tutelage.options import PreferenceOptions
from tutelage.train.logprobs import target_logprobs
from tutelage.train.preferences import Answers, log_ratios
from tutelage.train.trainer import measure


def thumb_losses(r: Tensor, sign: Tensor | float, z: Tensor | float, weight: Tensor | float, beta: float) -> Tensor:
    return weight * (1 - torch.sigmoid(beta * sign * (r - z)))


def kto_loss(model: Transformer, batch: Batch, beta: float) -> tuple[Tensor, int]:
    sign, z, weight = map(batch.column, ("sign", "z", "weight"))
    return thumb_losses(log_ratios(model, batch), sign, z, weight, beta).sum(), len(sign)


def with_z(model: Placement, rows: Sequence[Answers]) -> list[Example]:
    """The answers of (answer, mismatched answer) rows, with the z that the second ones give now."""
    mismatched = [wrong for _, wrong in rows]
    pairs = zip(mismatched, measure(model, mismatched, target_logprobs), strict=True)
    z = statistics.fmean([sum(logprobs) - sum(wrong.columns["reference"]) for wrong, logprobs in pairs] or [0])
    return [answer.with_columns(z=[max(0.0, z)]) for answer, _ in rows]


@on_ranks
def kto(data: Data, options: PreferenceOptions, reporter: Reporter) -> Result:
    job = Job(KTO, data, options, reporter)
    job.encode(job.original.with_system(options.system))
    labels = Counter(row.label for row in job.train.rows)
    if len(labels) < 2:
        cure = "`tutelage sft` learns from good answers alone" if labels[True] else "Add some good ones"
        raise UserError(
            f"KTO needs both kinds of answer, and all of these are {'good' if labels[True] else 'bad'}. {cure}."
        )
    reporter.say(
        f"Answers: {labels[True]:,} good and {labels[False]:,} bad, weighted so that each kind counts for half."
    )
    thumbs, unseen = with_mismatches(job.train), with_mismatches(job.held, labels)
    job.plan(len(thumbs), len(unseen))

    def train() -> Weights:
        model, loss = job.model.trainable(), partial(kto_loss, beta=options.beta)
        rows, held = job.with_reference(model, thumbs, unseen)
        return job.fit(
            model, loss, lambda step: with_z(model, job.schedule.take(rows, step)), lambda: with_z(model, held)
        )

    return job.run(train)


def with_mismatches(encoded: Encoded, labels: Counter[bool | None] | None = None) -> list[Answers]:
    """Each answer, beside its prompt with the answer of a row far away: neighbours in a file often share a prompt.

    Weights make each kind count for half, of these rows or of `labels`.
    """
    labels = labels or Counter(row.label for row in encoded.rows)
    weights = {label: labels.total() / (2 * number) for label, number in labels.items()}
    rows: list[Answers] = []
    for index, (row, own) in enumerate(zip(encoded.rows, encoded.examples, strict=True)):
        other = encoded.examples[index - max(1, len(encoded.rows) // 2)]
        tokens = own.tokens[: own.targets[0]] + [other.tokens[target] for target in other.targets]
        wrong = Example(tokens, list(range(own.targets[0], len(tokens)))).cut(encoded.max_length)
        rows.append((replace(own, columns={"sign": [1 if row.label else -1], "weight": [weights[row.label]]}), wrong))
    return rows
