"""What the stages that learn from rankings and thumbs share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tutelage.batch import Batch, Example, Item, members
from tutelage.console import SILENT, Reporter
from tutelage.distributed import world
from tutelage.distributed.placement import Placement
from tutelage.models.linear import swap
from tutelage.models.lora import LoRA
from tutelage.models.transformer import Transformer
from tutelage.train.logprobs import target_logprobs
from tutelage.train.plan import Schedule
from tutelage.train.trainer import measure

Answers = tuple[Example, ...]  # to one prompt


def ranking_loss(scores: Tensor, batch: Batch) -> tuple[Tensor, int]:
    """-log sigmoid(better - worse) (Bradley and Terry), for a score on each example, each item being best first.

    A ranking of K answers counts as one row: the mean of its K(K-1)/2 pairs, as in InstructGPT.
    """
    losses = [mean_pair_loss(ranked) for ranked in batch.by_item(scores)]
    return torch.stack(losses).sum(), len(losses)


def mean_pair_loss(ranked: Tensor) -> Tensor:
    better, worse = torch.triu_indices(len(ranked), len(ranked), 1, device=ranked.device)
    return -F.logsigmoid(ranked[better] - ranked[worse]).mean()


def log_ratios(model: Transformer, batch: Batch) -> Tensor:
    """log p(answer) - log p_reference(answer), for each example."""
    return batch.totals(target_logprobs(model, batch) - batch.column("reference"))


def with_reference(
    placement: Placement, rows: list[Answers], chunks: Sequence[list[int]], reporter: Reporter = SILENT
) -> list[Answers]:
    """Give the rows in `chunks` the column `reference`, from a model that is not yet trained. No copy of it is kept."""
    rows = list(rows)
    if world.size() == 1:  # LoRA's update starts at 0, so it need not be computed
        placement = Placement(placement.model.twin(), placement.micro_batch)
        swap(placement.model.layers, lambda projection: projection.base if isinstance(projection, LoRA) else projection)
    with reporter.progress("Reference", len(chunks)) as show:
        for done, indices in enumerate(chunks, 1):
            items: list[Item] = [rows[index] for index in indices]
            columns = iter(measure(placement, items, target_logprobs))
            for index, item in zip(indices, items, strict=True):
                rows[index] = tuple(example.with_columns(reference=next(columns)) for example in members(item))
            show(done, "")
    return rows


def first_epoch(schedule: Schedule) -> list[list[int]]:
    """Each row that the run will take, once, batched as it will first be, so that step 1's log-ratios are exactly 0."""
    return [schedule.indices(step) for step in range(1, min(schedule.steps, schedule.steps_in_epoch) + 1)]
