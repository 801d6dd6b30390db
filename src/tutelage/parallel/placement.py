"""A model with the way that a run computes it: its micro-batches, its forward options, and its ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from tutelage.batch import PLAIN, Batch, ForwardOptions, Item, micro_batches
from tutelage.model.projection import Projection
from tutelage.model.transformer import Transformer

T = TypeVar("T")
Objective = Callable[[Transformer, Batch], tuple[Tensor, int]]  # a summed loss, and how many terms it sums


class Placement:
    """Everything is in one process here. `ParallelPlacement` distributes it."""

    replica, replicas = 0, 1  # which share of the rows this process takes
    is_cut = False  # whether the model's modules hold only parts of their weights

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

    def collect(self, value: T) -> list[T]:
        """The value of each replica."""
        return [value]

    def weights(self) -> dict[str, Tensor]:
        """The parts of the trained weights that this process updates, each with room for its gradient."""
        weights: dict[str, Tensor] = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        return weights

    def run(self, function: Callable[[Transformer, Batch], T], batches: Iterable[Batch]) -> Iterator[tuple[Batch, T]]:
        """A function of each of this process's batches."""
        return ((batch, function(self.model, batch)) for batch in batches)

    def loss(self, objective: Objective, batches: Iterable[Batch], scale: float | None = None) -> tuple[float, int]:
        """The objective over all processes. With a `scale`, the gradients of that many times it are added up too."""
        total, terms = 0.0, 0
        for _, (loss, count) in self.run(objective, batches):
            if scale:
                (scale * loss).backward()
            total, terms = total + loss.item(), terms + count
        return total, terms

    def norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients.values())

    def updated(self, names: Iterable[str]) -> None:
        """Call this after changing these `weights`."""

    def described(self, name: str, part: Tensor) -> Tensor:
        """A tensor that is laid out as the weight of this name is, in a form that knows the whole."""
        return part

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This process's part of such a tensor."""
        return whole

    def gathered(self, convert: Callable[[Projection], Projection]) -> Transformer:
        """A plain copy of a model that `is_cut`, on every rank."""
        raise NotImplementedError
