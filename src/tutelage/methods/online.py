"""What PPO and GRPO share around their loop: prompts, rewards, defaults and the evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tutelage.backends import BACKENDS, choose_device
from tutelage.console import count
from tutelage.data.examples import encode_rows
from tutelage.distributed import world
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import Source
from tutelage.formats.private import JUDGE_CACHE
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.stages import Stage
from tutelage.options import RlOptions
from tutelage.rl.judge import Judge
from tutelage.rl.loop import Method, reinforce
from tutelage.rl.play import check_takes_tools
from tutelage.rl.policy import GROUP_TOKENS
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import choose_max_tokens
from tutelage.rl.toolbox import Toolbox
from tutelage.train.memory import parameter_counts
from tutelage.train.plan import describe


def learn_online[Options: RlOptions](
    job: Job[Options], begin: Callable[[Job[Options], Rewards, Toolbox | None], Method], full_critic: bool = False
) -> Result:
    options, say = job.options, job.reporter.say
    rewards = Rewards(options.reward, job.train_rows + job.held_rows, options.rubric)
    judge = Judge.of(rewards, options, options.device, job.reporter)
    local_judge = [name for _, name in filter(None, [rewards.judge]) if isinstance(name, Source)]
    if toolbox := Toolbox.of(options, job.reporter):
        check_takes_tools(job.original)
        job.train_rows, job.held_rows = toolbox.offered(job.train_rows), toolbox.offered(job.held_rows)
    max_tokens = choose_max_tokens(options.max_tokens, job.original, job.max_length)
    job.encode(job.original.with_system(options.system), partial(encode_rows, room=max_tokens))
    prompts, held = (list(zip(part.rows, part.examples, strict=True)) for part in (job.train, job.held))
    defaults = _defaults(job.stage, options, bool(job.encoder.template))
    written = max(max_tokens, min(GROUP_TOKENS, options.group_size * max_tokens))
    if toolbox:  # their results may fill the rest of a row
        written = max(written, job.max_length - max(len(example.tokens) for example in job.train.examples))
    others = _other_models(job, rewards, full_critic)
    others += sum(sum(parameter_counts(load_config(source))[:2]) + 2**30 for source in local_judge)  # with its KV cache
    job.plan(len(prompts), 0, written, others, max_tokens=max_tokens, **defaults)
    decided = job.options

    def train() -> Weights:
        say(describe(decided, job.schedule))
        answers = count(decided.group_size, "answer")
        turns = f"{count(decided.max_turns, 'turn')} of " * bool(toolbox)
        say(f"{answers} to each, of up to {turns}{max_tokens} tokens, from {decided.rollouts} weights.")
        if held and decided.patience:
            say(f"That is a budget: it ends once held-out reward has not risen in {count(decided.patience, 'check')}.")
        method = begin(job, rewards, toolbox)
        if judge and world.is_main_process():
            judge.cache.keep_in(job.folder.private / JUDGE_CACHE)
        alarm, trainer = reinforce(method, prompts, held, job.folder, judge), method.policy.trainer
        if judge:
            say(judge.account())
            job.folder.update(judge_tokens=judge.cache.tokens)
            judge.unload()
        if alarm:
            say(f"Stopped after step {trainer.step}: {alarm}.")
        if trainer.best_step < trainer.step:
            say(f"Keeping step {trainer.best_step}, the best that was checked.")
        job.folder.update(kept_step=trainer.best_step, stopped=alarm)
        rewards.models.clear()
        return trainer.result()

    return job.run(train, others=[source for _, source in rewards.sources] + local_judge)


def _other_models[Options: RlOptions](job: Job[Options], rewards: Rewards, full_critic: bool) -> float:
    """Bytes, roughly: the copy that answers, the reference unless LoRA shares it, reward models and a full critic."""
    options, own = job.options, sum(parameter_counts(job.config)[:2])
    scorers = [sum(parameter_counts(load_config(source))[:2]) for _, source in rewards.sources]
    return own * (1 + 2 * options.full) + 2 * sum(scorers) * options.full + 16 * full_critic * max([*scorers, own])


def _defaults(stage: Stage, options: RlOptions, chats: bool) -> dict[str, Any]:
    backend = BACKENDS[choose_device(options.device, to_train=world.size() == 1)]
    has_length = options.steps or options.epochs
    defaults = {
        "steps": None if has_length else stage.budget,
        "patience": 0 if has_length else None,
        "rollouts": "int8" if backend.prefers_int8 or options.zero == 3 else "exact",
        "unfinished_penalty": float(chats),  # plain text seldom ends by itself, and should not learn to
    }
    return {name: value for name, value in defaults.items() if getattr(options, name) in (None, "auto")}
