"""The one trainer. A stage gives it examples and an objective; it owns everything about the update."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tutelage.batch import Item, members
from tutelage.distributed import world
from tutelage.distributed.placement import Forward, Objective, Placement
from tutelage.distributed.state import gather_state
from tutelage.errors import UserError
from tutelage.hardware import reuse_freed_memory
from tutelage.train.adam import Adam

Optimizer = Callable[[dict[str, Tensor]], Adam]

MAX_GRAD_NORM = 1.0
WARMUP_SHARE = 0.05
MAX_SKIPPED = 5  # non-finite steps in a row before giving up
FIRST_SCALE, SCALE_PATIENCE = 2.0**10, 200  # fp16's factor on the loss, and the good steps after which it doubles


def learning_rate(step: int, steps: int, peak: float) -> float:
    """For steps 1 to `steps`: a linear warm-up, then a linear decay that ends just short of 0."""
    warmup = math.ceil(WARMUP_SHARE * steps)
    return peak * min(step / warmup, (steps + 1 - step) / (steps + 1 - warmup))


@torch.no_grad()
def measure(placement: Placement, items: Sequence[Item], function: Forward[Tensor]) -> list[list[float]]:
    """A function's value at each target of each example. Batches are cut as in training, so they round alike."""
    examples = [example for item in items for example in members(item)]
    places, found = {id(example): place for place, example in enumerate(examples)}, {}
    for batch, values in placement.run(function, placement.batches(items)):
        for example, part in zip(batch.examples, batch.by_example(values), strict=True):
            found[places[id(example)]] = part.tolist()
    found = {place: values for part in placement.collect(found) for place, values in part.items()}
    return [found[places[id(example)]] for example in examples]


class Trainer:
    """An optimizer on the parameters that require gradients, keeping a copy of those with the best held-out loss."""

    def __init__(
        self,
        placement: Placement,
        objective: Objective,
        *,
        steps: int,
        lr: float,
        seed: int,
        optimizer: Optimizer = Adam,
    ) -> None:
        self.objective, self.steps, self.lr, self.seed = objective, steps, lr, seed
        self.placement, self.model = placement, placement.model
        self.weights = self.placement.weights()
        self._gradients: dict[str, Any] = {name: weight.grad for name, weight in self.weights.items()}
        self.optimizer = optimizer(self.weights)
        tensors = {"best": self.weights, "weights": self.weights, **self.optimizer.state}
        on_ranks = world.all_gather({kind: list(names) for kind, names in tensors.items()})
        self._names = {kind: {name for rank in on_ranks for name in rank[kind]} for kind in tensors}
        self._names["counters"] = set(self._COUNTERS)
        reuse_freed_memory()
        self.step = self.skipped = self.steps_at_scale = 0
        self._scaled = self.model.norm.dtype == torch.float16  # whose small gradients would round to 0
        self.loss_scale = FIRST_SCALE if self._scaled else 1.0
        self.best: dict[str, Tensor] = {}
        self.best_step, self.best_loss, self.evaluations_since_best = 0, math.inf, 0

    def accumulate(self, items: Sequence[Item]) -> float:
        """Set the gradients to those of the mean loss over all the items, however they are cut up."""
        torch._foreach_zero_(gradients := list(self._gradients.values()))
        for router in self.model.routers:
            router.load.zero_()
        with torch.random.fork_rng(devices=[]):
            # Dropout depends on the step alone, so resuming is exact.
            torch.manual_seed(hash((self.seed, self.step)) + self.placement.replica)
            own = self.placement.batches(items, training=True)
            total, terms = self.placement.loss(self.objective, own, self.loss_scale)
        torch._foreach_div_(gradients, terms * self.loss_scale)
        return total / terms

    def update(self, *minibatches: Sequence[Item]) -> dict[str, Any]:
        """Take a step, with an update for each minibatch, and return its metrics. One that is not finite is skipped."""
        self.step += 1
        lr, losses, norms = learning_rate(self.step, self.steps, self.lr), [], []
        for items in minibatches:
            loss, norm = self._clipped(items)
            losses.append(loss)
            norms.append(norm)
            if not math.isfinite(loss + norm):
                self.skipped += 1
                if self.skipped >= min(MAX_SKIPPED, self.steps):
                    raise UserError(
                        f"The loss was not finite for {self.skipped} steps in a row. "
                        f"Train with a lower --lr{' or another --precision' * self._scaled}."
                    )
                return {"loss": None, "skipped": True}
            self.optimizer.step(lr)
            self._balance(lr)
            self.placement.updated(self.weights)
        self.skipped = 0
        return {"loss": statistics.fmean(losses or [0]), "lr": lr, "grad_norm": max(norms, default=0.0)}

    @torch.no_grad()
    def _balance(self, lr: float) -> None:
        for name, bias in self.weights.items():
            if name.endswith(".router.bias"):
                router: Any = self.model.get_submodule(name.removesuffix(".bias"))
                bias += self.placement.part(name, router.correction(lr))

    def _clipped(self, items: Sequence[Item]) -> tuple[float, float]:
        """The loss and the gradient's norm. If fp16 overflows, they are taken again at a lower scale."""
        while True:
            loss = self.accumulate(items)
            norm = self.placement.norm(self._gradients).item()
            if not self._scaled or math.isfinite(norm) or not math.isfinite(loss) or self.loss_scale < 1 / FIRST_SCALE:
                break
            self.loss_scale, self.steps_at_scale = self.loss_scale / 4, 0
        if norm > MAX_GRAD_NORM:
            torch._foreach_mul_(list(self._gradients.values()), MAX_GRAD_NORM / (norm + 1e-6))
        self.steps_at_scale += 1
        if self._scaled and self.steps_at_scale == SCALE_PATIENCE:
            self.loss_scale, self.steps_at_scale = 2 * self.loss_scale, 0
        return loss, norm

    @torch.no_grad()
    def evaluate(
        self, items: Sequence[Item], criterion: Objective | None = None, *, keeps: bool = True
    ) -> float | None:
        """The mean loss on held-out items, if it is finite. If it `keeps`, it `consider`s that or the `criterion`."""

        def mean(objective: Objective) -> float:
            total, terms = self.placement.loss(objective, self.placement.batches(items))
            return total / terms

        loss = mean(self.objective)
        if keeps:
            self.consider(mean(criterion) if criterion else loss)
        return loss if math.isfinite(loss) else None

    def consider(self, loss: float) -> None:
        """Keep a copy of the weights if their held-out loss is the best so far."""
        self.evaluations_since_best += 1
        if loss < self.best_loss:
            self.best = self.best or {name: torch.empty_like(w, device="cpu") for name, w in self.weights.items()}
            for name, weight in self.weights.items():
                self.best[name].copy_(weight.detach())
            self.best_step, self.best_loss, self.evaluations_since_best = self.step, loss, 0

    @torch.no_grad()
    def result(self) -> dict[str, Tensor]:
        """Go back to the best weights, if any were evaluated, and give them whole to the leader."""
        for name, best in self.best.items():
            self.weights[name].copy_(best)
        self.placement.updated(self.weights)
        outline, tensors = gather_state({name: self.placement.as_dtensor(name, w) for name, w in self.weights.items()})
        return {name: tensor for name, tensor in zip(outline, tensors, strict=True) if world.is_main_process()}

    _COUNTERS = "step", "skipped", "best_step", "best_loss", "evaluations_since_best", "loss_scale", "steps_at_scale"

    def state(self) -> dict[str, Tensor]:
        """All that resuming needs, by name."""
        state = {f"counters/{name}": torch.tensor(getattr(self, name), dtype=torch.float64) for name in self._COUNTERS}
        for kind, tensors in {"best": self.best, "weights": self.weights, **self.optimizer.state}.items():
            for name, tensor in tensors.items():
                state[f"{kind}/{name}"] = self.placement.as_dtensor(name, tensor) if tensor.ndim else tensor
        return state

    @torch.no_grad()
    def restore(self, key: str, whole: Tensor) -> None:
        """Take this process's part of one tensor of a `state`."""
        kind, _, name = key.partition("/")
        if name not in self._names.get(kind, ()):
            raise UserError(
                f"Cannot resume: the checkpoint holds {key}, which this run has no place for. "
                "Resume with the version of Tutelage that wrote it, or start again with --overwrite."
            )
        if kind == "counters":
            setattr(self, name, type(getattr(self, name))(whole))
        elif name in self.weights:  # or else it belongs to another pipeline stage
            part = self.placement.part(name, whole) if whole.ndim else whole
            if kind == "best":
                self.best[name] = part.cpu()
            else:
                (self.weights if kind == "weights" else self.optimizer.state[kind])[name].copy_(part)
            if kind == "weights":
                self.placement.updated([name])
