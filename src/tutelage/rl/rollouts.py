"""Answers sampled by the engine, with their rewards."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine
from tutelage.engine.generate import generate
from tutelage.engine.sampling import SamplingParams
from tutelage.errors import UserError
from tutelage.rl.rewards import Rewards
from tutelage.text.chat import ChatEncoder

Prompt = tuple[Row, Example]  # a row, and the tokens that its answers continue


def choose_max_tokens(wanted: int | None, encoder: ChatEncoder, max_seq_len: int) -> int:
    return wanted or min(encoder.with_thinking_budget(128) if encoder.template else 32, max_seq_len // 2)


@dataclass
class Rollout:
    """`example` holds the ids that were sampled, end token included, never those of the text tokenized again.

    Its column `engine` is their log-probabilities as they were drawn.
    """

    row: Row
    example: Example
    text: str  # the answer, which is all that is scored
    finished: bool
    reward: float = 0.0
    thought: str = ""


def roll_out(
    engine: Engine, encoder: ChatEncoder, prompts: Sequence[Prompt], limit: int, sampling: SamplingParams, skip: int = 0
) -> list[Rollout]:
    """An answer of at most `limit` tokens to each prompt. The first `skip` random streams are left to other ranks."""
    openings, rollouts = [opening.tokens for _, opening in prompts], []
    try:
        completions = generate(engine, encoder, openings, limit, sampling, first_stream=skip, raw=True)
    except UserError:
        raise UserError("The model's output is not finite. Train with a lower --lr.") from None
    for (row, opening), own in zip(prompts, completions, strict=True):
        tokens = opening.tokens + own.tokens
        example = Example(tokens, list(range(len(opening.tokens), len(tokens))), {"engine": own.sampler.logprobs})
        rollouts.append(Rollout(row, example, own.text, own.finish == "stop", thought=own.decoder.thought))
    return rollouts


def score(
    rollouts: list[Rollout], rewards: Rewards, encoder: ChatEncoder, agreed: Callable[[list[float]], list[float]] = list
) -> list[Rollout]:
    rows, texts = [rollout.row for rollout in rollouts], [rollout.text for rollout in rollouts]
    scores = rewards(rows, texts, continued=not encoder.template)
    for rollout, reward in zip(rollouts, agreed(scores), strict=True):
        rollout.reward = reward
    return rollouts


def summarise(rollouts: list[Rollout]) -> dict[str, float]:
    """The mean negative log-probability of the sampled tokens estimates the entropy."""
    return {
        "reward": statistics.fmean(rollout.reward for rollout in rollouts),
        "length": statistics.fmean(len(rollout.example.targets) for rollout in rollouts),
        "finished": statistics.fmean(rollout.finished for rollout in rollouts),
        "distinct": len({rollout.text.strip() for rollout in rollouts}) / len(rollouts),
        "entropy": -statistics.fmean(value for rollout in rollouts for value in rollout.example.columns["engine"]),
    }
