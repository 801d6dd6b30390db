"""The model that RL trains: it answers through the engine, and learns from its answers by the clipped policy loss."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tutelage.batch import Batch, Item
from tutelage.distributed.placement import Forward, Placement
from tutelage.engine.sampling import SamplingParams
from tutelage.models.transformer import Transformer
from tutelage.options import RlOptions
from tutelage.rl.actor import Actor
from tutelage.rl.losses import kl_penalty, policy_loss
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import Prompt, Rollout, score
from tutelage.rl.toolbox import Toolbox
from tutelage.train.logprobs import target_logprobs
from tutelage.train.trainable_model import TrainableModel
from tutelage.train.trainer import Trainer, measure

Group = list[Rollout]  # the answers to one prompt
Minibatch = list[Group]

GROUP_TOKENS = 768  # of answers that share one computation of their prompt: more would only cost memory


class Policy:
    """`reference` is the starting model. Under LoRA the two share their weights, as do reward models made from it."""

    def __init__(
        self,
        model: TrainableModel,
        rewards: Rewards,
        toolbox: Toolbox | None,
        options: RlOptions,
        kl_in_loss: float = 0.0,
    ) -> None:
        assert options.steps and options.lr
        self.options, self.encoder, self.rewards, self._kl_in_loss = options, model.encoder, rewards, kl_in_loss
        base = model.base()
        rewards.load(None if model.shards else base.model, mapped=model.shards)
        self.model = model.trainable(base)  # before anything that it may copy is rounded to the run's precision
        self.reference = model.placed(base.model)
        for scorer in rewards.models:
            scorer.placement = model.placed(scorer.model)
        self.trainer = Trainer(self.model, self._loss, steps=options.steps, lr=options.lr, seed=options.seed)
        self._logprobs = partial(target_logprobs, temperature=options.temperature)
        self._actor = Actor(self.model, options, int8=options.rollouts == "int8", toolbox=toolbox)
        self._sums: Counter[str] = Counter()

    def answer(self, prompts: Sequence[Prompt], seed: int) -> list[Rollout]:
        """Play an episode for each prompt, and score it by every reward but the judge."""
        options = self.options
        assert options.max_tokens
        sampling = SamplingParams(options.temperature, seed=hash((options.seed, seed)))
        rollouts = self._actor.answer(self.trainer.step, self.encoder, prompts, options.max_tokens, sampling)
        return score(rollouts, self.rewards, self.encoder, self.trainer.placement)

    def final_reward(self, rollout: Rollout) -> float:
        return rollout.reward - (0 if rollout.finished else self.options.unfinished_penalty or 0)

    def split(self, groups: list[Group]) -> list[Minibatch]:
        parts = min(self.options.minibatches, len(groups))
        return [groups[first::parts] for first in range(parts)]

    def add_logprobs(self, minibatches: list[Minibatch], *, old: bool, reference: bool) -> None:
        """The columns `old`, of the policy before this step's updates, and `reference`."""
        for name, model, wanted in ("old", self.model, old), ("reference", self.reference, reference):
            if wanted:
                add_column(minibatches, name, model, self._logprobs)

    def passes(self, minibatches: list[Minibatch]) -> list[list[Item]]:
        """The items of each update of a step."""
        order, epochs = random.Random(f"{self.options.seed} {self.trainer.step}"), range(self.options.ppo_epochs)
        return [items(minibatch) for _ in epochs for minibatch in order.sample(minibatches, len(minibatches))]

    def update(self, passes: list[list[Item]]) -> dict[str, Any]:
        """Learn from the column `advantage`."""
        self._sums.clear()
        metrics, sums = self.trainer.update(*passes), Counter[str]()
        for part in self.trainer.placement.collect(self._sums):
            sums.update(part)
        if not passes or metrics["loss"] is None:
            return metrics
        metrics |= {name: sums[name] / sums["tokens"] for name in ("clip_fraction", "engine_gap")}
        return metrics | ({"kl": max(0.0, sums["kl"] / sums["answers"])} if "kl" in sums else {})

    def _loss(self, model: Transformer, batch: Batch) -> tuple[Tensor, int]:
        new, present, clip = self._logprobs(model, batch), batch.examples[0].columns, self.options.clip
        old = batch.column("old") if "old" in present else new.detach()  # with one update, they are the same
        engine = batch.column("engine")
        loss = policy_loss(new, old, engine, batch.column("advantage"), clip)
        if self._kl_in_loss:
            loss = loss + self._kl_in_loss * kl_penalty(new, batch.column("reference"))
        with torch.no_grad():
            sums = {"clip_fraction": ((new - old).exp() - 1).abs() > clip, "engine_gap": (old - engine).abs()}
            sums |= {"kl": old - batch.column("reference")} if "reference" in present else {}
            self._sums.update({name: values.sum().item() for name, values in sums.items()})
            self._sums.update(tokens=len(new), answers=len(batch.examples))
        return loss.sum(), len(new)


def items(minibatch: Minibatch) -> list[Item]:
    """A group stays in one batch, so that its prompt is computed once."""
    found: list[Item] = []
    for group in minibatch:
        after_prompt = sum(len(rollout.example.tokens) - rollout.example.targets[0] for rollout in group)
        size = max(1, GROUP_TOKENS * len(group) // after_prompt)
        found += [tuple(r.example for r in group[start : start + size]) for start in range(0, len(group), size)]
    return found


def flattened(minibatches: list[Minibatch]) -> list[Rollout]:
    return [rollout for minibatch in minibatches for group in minibatch for rollout in group]


def add_column(minibatches: list[Minibatch], name: str, model: Placement, function: Forward[Tensor]) -> None:
    columns = [values for minibatch in minibatches for values in measure(model, items(minibatch), function)]
    for rollout, values in zip(flattened(minibatches), columns, strict=True):
        rollout.example = rollout.example.with_columns(**{name: values})


def mean_kl(rollouts: list[Rollout]) -> float:
    """KL(policy || reference) in nats an answer: the mean of log(p/q), floored at 0.

    The estimator in `kl_penalty` is not used here, because one rare token can make it huge, and trip the guard.
    """
    columns = (rollout.example.columns for rollout in rollouts)
    return max(0.0, statistics.fmean(sum(column["old"]) - sum(column["reference"]) for column in columns))
