"""The loop that PPO and GRPO share: answer, score, check, learn."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tutelage.console import Reporter
from tutelage.errors import RewardError
from tutelage.options import RlOptions
from tutelage.rl import guards
from tutelage.rl.policy import Minibatch, Policy, flattened, mean_kl
from tutelage.rl.rollouts import Prompt, summarise
from tutelage.train.folder import RunFolder
from tutelage.train.plan import Schedule
from tutelage.train.run import Run, Stateful

CHECK_EVERY = 10  # steps, or fewer in a short run
CHECK_PROMPTS = 64  # of the held-out ones
SHOWN_ANSWERS = 3


@dataclass(frozen=True)
class Method:
    """`learn` takes a step from scored answers. They have the column `old` if reused, and `reference` if wanted."""

    policy: Policy
    learn: Callable[[list[Minibatch]], dict[str, Any]]
    wants_reference: bool
    whole: Stateful | None = None  # what a checkpoint holds, if that is more than the policy's trainer


@dataclass(frozen=True)
class _Experience:
    """A step's scored rollouts, and their metrics. `alarm` is a guard's reason to stop."""

    minibatches: list[Minibatch]
    metrics: dict[str, Any]
    alarm: str | None


def reinforce(method: Method, train: list[Prompt], held: list[Prompt], folder: RunFolder) -> str | None:
    """Train until the steps run out, held-out reward stops rising, or a guard trips. Returns the guard's reason.

    All randomness is a function of the seed and the step, so a resumed run needs none saved.
    """
    trainer, options = method.policy.trainer, method.policy.options
    schedule, every = Schedule(len(train), 0, options), min(CHECK_EVERY, math.ceil(trainer.steps / 4))

    def collect(checking: bool) -> _Experience:
        prompts = schedule.full_batch(train, trainer.step + 1)
        try:
            return _collect(method, prompts, held[:CHECK_PROMPTS], checking, folder.reporter)
        except RewardError as error:
            run.save()
            raise RewardError(f"{error}\nStep {trainer.step} is saved. Mend the reward, and add --resume.") from error

    given: set[str] = set()
    with Run(folder, trainer, options, method.whole) as run:
        while not run.finished:
            experience = collect(checking=trainer.step % every == 0)
            for advice in _advice(experience.metrics, options):
                if advice not in given:
                    given.add(advice)
                    folder.reporter.say(f"Step {trainer.step + 1}: {advice}")
            metrics = method.learn(experience.minibatches) | experience.metrics
            alarm = experience.alarm or guards.strayed(metrics.get("kl"), options.max_kl)
            run.record(
                metrics, sum(len(rollout.example.tokens) for rollout in flattened(experience.minibatches)), alarm
            )
        if trainer.step == trainer.steps and not run.stopped:
            return collect(checking=True).alarm
    return run.stopped


def _advice(metrics: dict[str, Any], options: RlOptions) -> Iterator[str]:
    if metrics["tied"] == 1:
        yield "every reward ties. If that goes on, the task is too hard or too easy, or the reward is constant."
    if options.unfinished_penalty and metrics["finished"] < 0.5:
        yield "most answers are cut off and penalised, which teaches brevity. If they need room, raise --max-tokens."


def _collect(
    method: Method, prompts: list[Prompt], held: list[Prompt], checking: bool, reporter: Reporter
) -> _Experience:
    """A check also measures the KL and the held-out reward, and keeps the weights if they are the best that pass."""
    policy, trainer, options = method.policy, method.policy.trainer, method.policy.options
    size = options.group_size
    rollouts = policy.answer([prompt for prompt in prompts for _ in range(size)], seed=trainer.step + 1)
    groups = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
    minibatches = policy.split(groups)
    compared = groups if size > 1 else [rollouts]
    tied = sum(len({rollout.reward for rollout in group}) == 1 for group in compared) / len(compared)
    metrics: dict[str, Any] = summarise(rollouts) | {"tied": tied}

    measuring = checking and trainer.step > 0  # before the first update, the KL is 0
    old, reference = options.reuses_answers or measuring, method.wants_reference or measuring
    policy.add_logprobs(minibatches, old=old, reference=reference)
    if checking or (old and reference):
        metrics["kl"] = mean_kl(rollouts) if old and reference else 0.0
    alarm = guards.strayed(metrics.get("kl"), options.max_kl)
    alarm = alarm or guards.collapsed(rollouts, policy.rewards, options.max_same, reporter)
    if not checking:
        return _Experience(minibatches, metrics, alarm)

    merit = float(trainer.step)  # with nothing held out, later is better
    if held:
        rollouts = policy.answer(held, seed=0)  # the same random numbers each time, so that changes are the model's
        metrics["eval_reward"] = summarise(rollouts)["reward"]
        merit = sum(map(policy.final_reward, rollouts)) / len(rollouts)
        alarm = alarm or guards.collapsed(rollouts, policy.rewards, options.max_same, reporter)
    metrics["samples"] = [
        {"prompt": rollout.row.messages[-1]["content"], "answer": rollout.text, "reward": rollout.reward}
        for rollout in rollouts[:SHOWN_ANSWERS]
    ]
    if trainer.step == 0:  # kept only if a guard trips before any trained step has passed
        trainer.consider(sys.float_info.max)
    elif not alarm:
        trainer.consider(-merit)
    return _Experience(minibatches, metrics, alarm)
