"""Answers sampled by the engine, with their rewards."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.engine.engine import Engine, Request
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.errors import UserError
from tutelage.rl.rewards import Rewards
from tutelage.text.chat import ChatEncoder
from tutelage.text.stream import StreamDecoder

Prompt = tuple[Row, Example]  # a row, and the tokens that its answers continue


def choose_max_tokens(wanted: int | None, encoder: ChatEncoder, context: int) -> int:
    return wanted or min(encoder.with_thinking_budget(128) if encoder.template else 32, context // 2)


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
    engine: Engine,
    encoder: ChatEncoder,
    prompts: Sequence[Prompt],
    max_tokens: int,
    sampling: SamplingParams,
    first: int = 0,
) -> list[Rollout]:
    """An answer to each prompt, each from its own random stream. The model's own sampling settings play no part."""
    samplers = [Sampler(sampling, first + stream) for stream in range(len(prompts))]
    requests = [
        Request(opening.tokens, sampler, max_tokens, encoder.stop_ids)
        for (_, opening), sampler in zip(prompts, samplers, strict=True)
    ]
    rollouts = []
    for (row, opening), sampler, outputs in zip(prompts, samplers, engine.complete(requests), strict=True):
        if outputs[-1].finish == "error":
            raise UserError("The model's output is not finite. Train with a lower --lr.")
        answer, finished = [output.token for output in outputs], outputs[-1].finish == "stop"
        decoder = encoder.decoder(opening.tokens) if encoder.template else StreamDecoder(encoder.tokenizer)
        text = "".join(map(decoder.push, answer[:-1] if finished else answer)) + decoder.finish()
        tokens = opening.tokens + answer
        example = Example(tokens, list(range(len(opening.tokens), len(tokens))), {"engine": sampler.logprobs})
        rollouts.append(Rollout(row, example, text, finished, thought=decoder.thought))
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
    """The mean surprise at a sampled token estimates the entropy."""
    return {
        "reward": statistics.fmean(rollout.reward for rollout in rollouts),
        "length": statistics.fmean(len(rollout.example.targets) for rollout in rollouts),
        "finished": statistics.fmean(rollout.finished for rollout in rollouts),
        "distinct": len({rollout.text.strip() for rollout in rollouts}) / len(rollouts),
        "entropy": -statistics.fmean(value for rollout in rollouts for value in rollout.example.columns["engine"]),
    }
