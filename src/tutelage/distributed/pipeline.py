"""Pipeline parallelism. Each rank has consecutive layers, and micro-batches follow the 1F1B schedule."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from tutelage.batch import Batch
from tutelage.distributed.placement import Objective
from tutelage.models.linear import DenseLinear
from tutelage.models.packed import attention_for, count_loads, positioned
from tutelage.models.transformer import Transformer


def keep_own_layers(model: Transformer, mesh: DeviceMesh) -> None:
    """The first stage also keeps the embedding, and the last the head. If the two are tied, both keep it."""
    stage, stages, depth = mesh.get_local_rank(), mesh.size(), len(model.layers)
    for index in range(depth):
        if index * stages // depth != stage:
            del model.layers[str(index)]
    first, last = stage == 0, stage == stages - 1
    if not first:
        model.learned = None
    if not last:
        model.unembedding = None
        model.norm.requires_grad_(False)
    if not (first or (last and model.config.tied)):
        model.embedding = DenseLinear(torch.empty(0, 0)).requires_grad_(False)


class _Stage(nn.Module):
    """Every rank has every batch, so only the residual stream is sent, padded to one shape."""

    def __init__(
        self, model: Transformer, objective: Objective, batches: list[Batch | None], first: bool, last: bool
    ) -> None:
        super().__init__()
        self.model, self._objective, self._batches, self._first, self._last = model, objective, batches, first, last
        self.results: list[tuple[float, int]] = []

    def forward(self, x: Tensor, number: Tensor) -> Tensor:
        model, batch = self.model, self._batches[int(number)]
        if batch is None:  # there must be as many micro-batches as stages
            nothing = 0 * next(weight for weight in model.parameters() if weight.requires_grad).sum()
            return (x.sum()[None] if self._last else x) * nothing
        if not self._first:
            batch = replace(batch, options=batch.options._replace(hidden=x[0, : len(batch.tokens)]))
        if self._last:
            loss, count = self._objective(model, batch)
            self.results.append((loss.item(), count))
            return loss[None]
        y = model.residual(batch.tokens, batch.positions, attention_for(model, batch), batch.options)
        count_loads(model, batch)
        return F.pad(y, (0, 0, 0, x.shape[1] - len(y)))[None]


def through_pipeline(
    model: Transformer, mesh: DeviceMesh, objective: Objective, batches: list[Batch], scale: float | None
) -> tuple[float, int]:
    """The summed loss and its count on the last stage, and zeros on the others."""
    if not batches:
        return 0.0, 0
    batches = [positioned(model.config, batch) for batch in batches]
    index, stages, device = mesh.get_local_rank(), mesh.size(), model.device
    first, last, count = index == 0, index == stages - 1, max(stages, len(batches))
    module = _Stage(model, objective, [*batches, *[None] * stages], first, last)
    shape = 1, max(len(batch.tokens) for batch in batches), model.config.hidden_size
    given, made = (torch.empty(size, device=device, requires_grad=True) for size in (shape, (1,) if last else shape))
    given = given.detach() if first else given
    stage = PipelineStage(module, index, stages, device, (given,), (made,), group=mesh.get_group())
    schedule = Schedule1F1B(stage, count, loss_fn=lambda loss, _: (scale or 1) * loss.sum(), scale_grads=False)
    numbers, blank = torch.arange(count, device=device), torch.zeros(shape, device=device).expand(count, -1, -1)
    (schedule.step if scale else schedule.eval)(*[blank] * first, target=numbers if last else None, number=numbers)
    return sum(loss for loss, _ in module.results), sum(terms for _, terms in module.results)
