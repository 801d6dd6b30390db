"""PPO (Schulman et al., 2017), as InstructGPT used it.

A token's reward is -beta log(p / p_reference), and the last token also gets the answer's score. A critic learns the
reward still to come, and GAE turns the two into advantages.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tutelage.batch import Batch, Example
from tutelage.console import Reporter
from tutelage.distributed.launch import on_ranks
from tutelage.formats.hf_model import load_model
from tutelage.methods.job import Job, Result
from tutelage.methods.online import learn_online
from tutelage.methods.stages import PPO, Data
from tutelage.models.lora import add_lora, merge
from tutelage.models.packed import target_scores
from tutelage.models.transformer import Transformer
from tutelage.options import PpoOptions
from tutelage.rl.loop import Method
from tutelage.rl.losses import gae, standardised, value_loss
from tutelage.rl.policy import Minibatch, Policy, add_column, flattened
from tutelage.rl.rewards import Rewards
from tutelage.rl.toolbox import Toolbox
from tutelage.train.trainer import Trainer

KL_GAIN = 0.15  # the most that beta rises in a step; it falls by at most a fifth of that, as KL is slow to come down


@on_ranks
def ppo(data: Data, options: PpoOptions, reporter: Reporter) -> Result:
    return learn_online(Job(PPO, data, options, reporter), begin, full_critic=options.full or options.full_critic)


def begin(job: Job[PpoOptions], rewards: Rewards, toolbox: Toolbox | None) -> Method:
    learner = Ppo(job, rewards, toolbox)
    return Method(learner.policy, learner.learn, wants_reference=True, whole=learner)


class Ppo:
    def __init__(self, job: Job[PpoOptions], rewards: Rewards, toolbox: Toolbox | None) -> None:
        options = job.options
        assert options.steps and options.lr
        self.options, self.beta = options, options.kl
        self._old_values: dict[int, Sequence[float]] = {}  # of each example, fixed over a step's updates
        self.policy = Policy(job.model, rewards, toolbox, options)
        model, self._shift = _critic(job, self.policy)
        lr = options.lr / (10 if options.full_critic and not options.full else 1)
        self.critic = Trainer(job.model.placed(model), self._value_loss, steps=options.steps, lr=lr, seed=options.seed)

    def learn(self, minibatches: list[Minibatch]) -> dict[str, Any]:
        """With one update a step, neither old log-probabilities nor old values need a pass of their own."""
        options, rollouts = self.options, flattened(minibatches)
        if not rollouts:  # the judge failed on every group
            self.critic.update()
            return self.policy.update([])
        for rollout in rollouts:
            columns = rollout.example.columns
            logprobs = columns["old" if options.reuses_answers else "engine"]
            rewards = -self.beta * np.subtract(logprobs, columns["reference"])
            rewards[-1] += self.policy.final_reward(rollout)
            rollout.example = rollout.example.with_columns(reward=rewards.tolist())
        if options.reuses_answers:
            add_column(minibatches, "value", self.critic.placement, self._values)
        self._old_values = {id(r.example): r.example.columns["value"] for r in rollouts if options.reuses_answers}
        critic_loss = self.critic.update(*self.policy.passes(minibatches))["loss"]

        known = {
            i: self._old_values[id(r.example)] for i, r in enumerate(rollouts) if id(r.example) in self._old_values
        }
        for part in self.critic.placement.collect(known):  # each replica has seen its own answers' values
            self._old_values |= {id(rollouts[i].example): values for i, values in part.items()}

        advantages = [self._advantages(rollout.example) for rollout in rollouts]
        everything = np.concatenate(advantages)
        whitened = np.split(standardised(everything), np.cumsum([len(part) for part in advantages[:-1]], dtype=int))
        for rollout, advantage in zip(rollouts, whitened, strict=True):
            rollout.example = rollout.example.with_columns(advantage=advantage.tolist())
        metrics = self.policy.update(self.policy.passes(minibatches))

        metrics |= {
            "value_loss": critic_loss,
            "value_error": float(np.sqrt(np.mean(everything**2))),
            "kl_coefficient": self.beta,
        }
        if options.target_kl and "kl" in metrics:  # the controller of Ziegler et al. (2019)
            self.beta *= 1 + KL_GAIN * min(1, max(-0.2, metrics["kl"] / options.target_kl - 1))
        return metrics

    def _advantages(self, example: Example) -> np.ndarray:
        return gae(example.columns["reward"], self._old_values[id(example)], self.options.gae_lambda)

    def _values(self, model: Transformer, batch: Batch) -> Tensor:
        return target_scores(model, batch) - self._shift

    def _value_loss(self, model: Transformer, batch: Batch) -> tuple[Tensor, int]:
        new, olds = self._values(model, batch), []
        for example, values in zip(batch.examples, batch.by_example(new), strict=True):
            olds.append(self._old_values.setdefault(id(example), values.tolist()))
        old = new.new_tensor(np.concatenate(olds))
        advantages = new.new_tensor(np.concatenate([self._advantages(example) for example in batch.examples]))
        return value_loss(new, old, old + advantages, self.options.clip).sum(), len(new)

    def state(self) -> dict[str, Tensor]:
        critic = {f"critic/{name}": tensor for name, tensor in self.critic.state().items()}
        return self.policy.trainer.state() | critic | {"kl_coefficient": torch.tensor(self.beta, dtype=torch.float64)}

    def restore(self, key: str, whole: Tensor) -> None:
        if key == "kl_coefficient":
            self.beta = whole.item()
        else:
            trainer = self.critic if key.startswith("critic/") else self.policy.trainer
            trainer.restore(key.removeprefix("critic/"), whole)


def _critic(job: Job[PpoOptions], policy: Policy) -> tuple[Transformer, float]:
    """The critic and the level of its scores. It starts from a reward model that can read the policy's tokens."""
    options, shards = job.options, job.model.shards
    start, shift, name = job.model.base().model if shards else policy.reference.model, 0.0, "the starting model"
    for (weight, source), scorer in zip(policy.rewards.sources, policy.rewards.models, strict=True):
        if weight > 0 and scorer.encoder.tokenizer.vocabulary() == policy.encoder.tokenizer.vocabulary():
            start = load_model(source, mapped=True) if shards else scorer.model  # a sharded one has no twin
            shift, name = scorer.shift, scorer.name
            break
    job.reporter.say(f"The critic starts from {name}.")
    model = job.model.copy_of(start, own=options.full or options.full_critic)
    model.make_scalar()
    if options.lora_rank and not options.full_critic:
        add_lora(model, options.lora_rank, options.seed + 1)
        return model, shift
    merge(model)
    return model.requires_grad_(), shift
