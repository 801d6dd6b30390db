"""The loop that PPO and GRPO share: answer, score, check, learn."""

import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tutelage.console import Reporter, count
from tutelage.distributed import world
from tutelage.errors import RewardError
from tutelage.options import RlOptions
from tutelage.rl import guards
from tutelage.rl.judge import Judge
from tutelage.rl.policy import Group, Minibatch, Policy, flattened, mean_kl
from tutelage.rl.rollouts import Prompt, Rollout, summarise
from tutelage.train.folder import RunFolder
from tutelage.train.plan import Schedule
from tutelage.train.run import Run, Stateful

CHECK_EVERY = 10  # steps, or fewer in a short run
CHECK_PROMPTS = 64  # of the held-out ones
SHOWN_ANSWERS = 3
MAX_UNJUDGED = 3  # steps in a row in which the judge scores no group, before the run stops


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


def reinforce(
    method: Method, train: list[Prompt], held: list[Prompt], folder: RunFolder, judge: Judge | None = None
) -> str | None:
    """Train until the steps run out, held-out reward stops rising, or a guard trips. Returns the guard's reason.

    All randomness is a function of the seed and the step, so a resumed run needs none saved.
    """
    trainer, options = method.policy.trainer, method.policy.options
    schedule, every = Schedule(len(train), 0, options), min(CHECK_EVERY, math.ceil(trainer.steps / 4))

    unjudged = 0

    def collect(checking: bool) -> _Experience:
        nonlocal unjudged
        prompts = schedule.full_batch(train, trainer.step + 1)
        try:
            experience = _collect(method, judge, prompts, held[:CHECK_PROMPTS], checking, folder.reporter)
            unjudged = 0 if experience.minibatches else unjudged + 1
            if judge and unjudged >= min(MAX_UNJUDGED, trainer.steps):
                raise RewardError(f"The judge has scored no group in {count(unjudged, 'step')}: {judge.last_failure}")
            return experience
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
    if metrics.get("tied") == 1:
        yield "every reward ties. If that goes on, the task is too hard or too easy, or the reward is constant."
    if options.unfinished_penalty and metrics["finished"] < 0.5:
        yield "most answers are cut off and penalised, which teaches brevity. If they need room, raise --max-tokens."


def _judged(judge: Judge, groups: list[Group], *, held: bool = False) -> tuple[list[Group], int]:
    """The groups that the judge could score, with its scores added, and the tokens that it took. Only the leader asks.

    A judge's scores are relative, so a `held` episode is compared with the starting model's for the same row.
    """

    def ask() -> tuple[list[list[float] | None], int]:
        before, cases = judge.cache.tokens, [(group[0].row, [each.episode for each in group]) for group in groups]
        return (judge.against_first if held else judge.compare)(cases), judge.cache.tokens - before

    scores, tokens = world.from_leader(ask)
    for group, own in zip(groups, scores, strict=True):
        for rollout, value in zip(group, own or (), strict=bool(own)):
            rollout.reward += judge.weight * value
    return [group for group, own in zip(groups, scores, strict=True) if own], tokens


def _mean_reward(rollouts: list[Rollout]) -> float:
    return statistics.fmean(rollout.reward for rollout in rollouts)


def _collect(
    method: Method, judge: Judge | None, prompts: list[Prompt], held: list[Prompt], checking: bool, reporter: Reporter
) -> _Experience:
    """A check also measures the KL and the held-out reward, and keeps the weights if they are the best that pass."""
    policy, trainer, options = method.policy, method.policy.trainer, method.policy.options
    size = options.group_size
    rollouts = policy.answer([prompt for prompt in prompts for _ in range(size)], seed=trainer.step + 1)
    groups = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
    metrics: dict[str, Any] = summarise(rollouts, tools=bool(options.tools))
    if judge and trainer.step < trainer.steps:  # after the last step, these answers are only for the guards
        groups, metrics["judge_tokens"] = _judged(judge, groups)
        metrics["unjudged"] = 1 - len(groups) / len(prompts)
    minibatches, scored = policy.split(groups), [rollout for group in groups for rollout in group]
    if scored:
        compared = groups if size > 1 else [scored]
        tied = sum(len({rollout.reward for rollout in group}) == 1 for group in compared) / len(compared)
        metrics = {"reward": _mean_reward(scored)} | metrics | {"tied": tied}

    measuring = checking and trainer.step > 0  # before the first update, the KL is 0
    old, reference = options.reuses_answers or measuring, method.wants_reference or measuring
    policy.add_logprobs(minibatches, old=old, reference=reference)
    if scored and (checking or (old and reference)):
        metrics["kl"] = mean_kl(scored) if old and reference else 0.0
    alarm = guards.strayed(metrics.get("kl"), options.max_kl)
    alarm = alarm or guards.collapsed(rollouts, policy.rewards, options.max_same, reporter)
    if not checking:
        return _Experience(minibatches, metrics, alarm)

    merit: float | None = float(trainer.step)  # with nothing held out, later is better
    if held:
        scored = policy.answer(held, seed=0)  # the same random numbers each time, so that changes are the model's
        alarm = alarm or guards.collapsed(scored, policy.rewards, options.max_same, reporter)
        if judge:
            kept, tokens = _judged(judge, [[rollout] for rollout in scored], held=True)
            scored, metrics["judge_tokens"] = [rollout for [rollout] in kept], metrics.get("judge_tokens", 0) + tokens
        merit = sum(map(policy.final_reward, scored)) / len(scored) if scored else None
        metrics |= {"eval_reward": _mean_reward(scored)} if scored else {}
    metrics["samples"] = [
        {"prompt": each.row.messages[-1]["content"], "answer": each.episode.transcript, "reward": each.reward}
        for each in scored[:SHOWN_ANSWERS]
    ]
    if trainer.step == 0:  # kept only if a guard trips before any trained step has passed
        trainer.consider(sys.float_info.max)
    elif merit is not None and not alarm:
        trainer.consider(-merit)
    return _Experience(minibatches, metrics, alarm)
