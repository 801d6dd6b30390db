"""What PPO and GRPO share around their loop: prompts, rewards, defaults and the verdict."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tutelage.backends import BACKENDS, choose_device
from tutelage.console import Reporter, count
from tutelage.data.examples import encode_rows
from tutelage.distributed import world
from tutelage.evals.rewards import evaluate_rewards
from tutelage.formats.hf_model import load_config
from tutelage.methods.job import Data, Job, Result
from tutelage.options import RlOptions
from tutelage.rl.loop import Method, reinforce
from tutelage.rl.policy import GROUP_TOKENS
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import choose_max_tokens
from tutelage.train.memory import parameter_counts
from tutelage.train.plan import Schedule, describe
from tutelage.train.trainable_model import TrainableModel

BUDGET = {"ppo": 60, "grpo": 100}  # steps, for a run that is given no length


def learn_online[Options: RlOptions](
    stage: str,
    data: Data,
    options: Options,
    reporter: Reporter,
    begin: Callable[[TrainableModel, Rewards, Options, Reporter], Method],
) -> Result:
    job = Job(stage, data, options, reporter)
    rewards = Rewards(options.reward, job.train_rows + job.held_rows)
    max_tokens = choose_max_tokens(options.max_tokens, job.original, job.max_length)
    job.encode(job.original.with_system(options.system), partial(encode_rows, room=max_tokens))
    prompts, held = (list(zip(part.rows, part.examples, strict=True)) for part in (job.train, job.held))
    defaults = _defaults(stage, options, bool(job.encoder.template))
    written = max(max_tokens, min(GROUP_TOKENS, options.group_size * max_tokens))
    student = job.plan(len(prompts), written, _other_models(job, rewards), max_tokens=max_tokens, **defaults)
    decided = job.options

    def train() -> dict[str, Tensor]:
        reporter.say(describe(decided, Schedule(len(prompts), 0, decided)))
        answers = count(decided.group_size, "answer")
        reporter.say(f"{answers} to each, of up to {max_tokens} tokens, from {decided.rollouts} weights.")
        if held and decided.patience:
            reporter.say(
                f"That is a budget: it ends once held-out reward has not risen in {count(decided.patience, 'check')}."
            )
        method = begin(student, rewards, decided, reporter)
        alarm, trainer = reinforce(method, prompts, held, job.folder), method.policy.trainer
        if alarm:
            reporter.say(f"Stopped after step {trainer.step}: {alarm}.")
        if trainer.best_step < trainer.step:
            reporter.say(f"Keeping step {trainer.best_step}, the best that was checked.")
        job.folder.update(kept_step=trainer.best_step, stopped=alarm)
        rewards.models.clear()
        return trainer.result()

    others = [source for _, source in rewards.sources]
    return job.run(lambda: student.save(job.folder.path, train()), evaluate_rewards, others)


def _other_models[Options: RlOptions](job: Job[Options], rewards: Rewards) -> float:
    """Bytes, roughly: the copy that answers, the reference unless LoRA shares it, reward models and a full critic."""
    options, own = job.options, sum(parameter_counts(job.config)[:2])
    scorers = [sum(parameter_counts(load_config(source))[:2]) for _, source in rewards.sources]
    critic = job.stage == "ppo" and (options.full or getattr(options, "full_critic", False))
    return own * (1 + 2 * options.full) + 2 * sum(scorers) * options.full + 16 * critic * max([*scorers, own])


def _defaults(stage: str, options: RlOptions, chats: bool) -> dict[str, Any]:
    backend = BACKENDS[choose_device(options.device, to_train=world.size() == 1)]
    has_length = options.steps or options.epochs
    defaults = {
        "steps": None if has_length else BUDGET[stage],
        "patience": 0 if has_length else None,
        "rollouts": "int8" if backend.prefers_int8 or options.zero == 3 else "exact",
        "unfinished_penalty": float(chats),  # plain text seldom ends by itself, and should not learn to
    }
    return {name: value for name, value in defaults.items() if getattr(options, name) in (None, "auto")}
