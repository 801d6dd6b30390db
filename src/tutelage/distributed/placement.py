"""A model with the way that a run computes it: its micro-batches, its forward options, and its ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tutelage.batch import PLAIN, Batch, ForwardOptions, Item, micro_batches
from tutelage.models.linear import Linear
from tutelage.models.transformer import Transformer

type Forward[T] = Callable[[Transformer, Batch], T]
type Objective = Forward[tuple[Tensor, int]]  # a summed loss, and how many terms it sums


class Placement:
    """Everything is in one process here. `ParallelPlacement` distributes it."""

    replica, replicas = 0, 1  # this process's data-parallel rank, and their number
    is_sharded = False  # whether the model's modules hold only shards of their weights

    def __init__(self, model: Transformer, micro_batch: int | None = None, options: ForwardOptions = PLAIN) -> None:
        self.model, self.micro_batch, self.options = model, micro_batch, options

    def batches(self, items: Sequence[Item], *, training: bool = False) -> Iterator[Batch]:
        """This process's share of the items, in micro-batches. It also puts the model in train or eval mode."""
        model, options = self.model.train(training), self.options if training else PLAIN
        tokens = self.micro_batch or model.backend.usual_micro_batch(model.config)
        # Under dropout, equal prefixes have unequal states, so they cannot be shared.
        packed = micro_batches(self.share(items), tokens, share=not options.dropout, device=model.device)
        return (replace(batch, options=options) for batch in packed)

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """The items that this process computes."""
        return items

    def collect[T](self, value: T) -> list[T]:
        """The value of each replica."""
        return [value]

    def weights(self) -> dict[str, Tensor]:
        """The shards of the trained weights that this process updates, each with its gradient allocated."""
        weights: dict[str, Tensor] = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        return weights

    def run[T](self, function: Forward[T], batches: Iterable[Batch]) -> Iterator[tuple[Batch, T]]:
        """A function of each of this process's batches."""
        return ((batch, function(self.model, batch)) for batch in batches)

    def loss(self, objective: Objective, batches: Iterable[Batch], scale: float | None = None) -> tuple[float, int]:
        """The objective over all processes. With a `scale`, also accumulate the gradients of scale * loss."""
        losses, terms = [], 0
        for _, (loss, count) in self.run(objective, batches):
            if scale:
                (scale * loss).backward()
            losses.append(loss.detach())  # read only at the end, so that the next batch is packed while this one runs
            terms += count
        return sum(loss.item() for loss in losses), terms

    def norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients.values())

    def updated(self, names: Iterable[str]) -> None:
        """Call this after changing these `weights`."""

    def as_dtensor(self, name: str, part: Tensor) -> Tensor:
        """A shard laid out like the weight of this name, as a DTensor. In one process it stays as it is."""
        return part

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This process's shard of a tensor that has the shape of this weight."""
        return whole

    def gathered(self, convert: Callable[[Linear], Linear]) -> Transformer:
        """A plain copy of a model that `is_sharded`, on every rank."""
        raise NotImplementedError
