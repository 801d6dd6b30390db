"""Episodes sampled by the engine, with their rewards."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tutelage.batch import Example
from tutelage.data.rows import Row
from tutelage.distributed.placement import Placement
from tutelage.engine.engine import Engine
from tutelage.engine.sampling import BROKEN, Sampler, SamplingParams
from tutelage.errors import RewardError, UserError
from tutelage.rl.episodes import Episode
from tutelage.rl.play import Player, play
from tutelage.rl.rewards import Rewards
from tutelage.rl.toolbox import Toolbox
from tutelage.text.chat import ChatEncoder

Prompt = tuple[Row, Example]  # a row, and the tokens that its answers continue


def choose_max_tokens(wanted: int | None, encoder: ChatEncoder, max_seq_len: int) -> int:
    return wanted or min(encoder.with_thinking_budget(128) if encoder.template else 32, max_seq_len // 2)


@dataclass
class Rollout:
    """`example` holds the ids that were sampled, end tokens included, never those of the text tokenized again.

    They are its targets, and its column `engine` is their log-probabilities as they were drawn.
    """

    row: Row
    example: Example
    episode: Episode
    reward: float = 0.0

    @property
    def text(self) -> str:
        return self.episode.answer

    @property
    def finished(self) -> bool:
        return self.episode.finished


def roll_out(
    engine: Engine,
    encoder: ChatEncoder,
    prompts: Sequence[Prompt],
    limit: int,
    sampling: SamplingParams,
    skip: int = 0,
    toolbox: Toolbox | None = None,
    max_length: int | None = None,
) -> list[Rollout]:
    """An episode for each prompt, of turns of at most `limit` tokens. The first `skip` random streams are others'."""
    players = [
        Player(row, opening.tokens, encoder, Sampler(sampling, stream), limit, toolbox)
        for stream, (row, opening) in enumerate(prompts, skip)
    ]
    try:
        play(engine, players, max_length)
    except UserError as error:
        if str(error) != BROKEN:
            raise
        raise UserError("The model's output is not finite. Train with a lower --lr.") from None
    return [Rollout(player.row, player.example, player.episode) for player in players]


def own_slice(placement: Placement, total: int) -> slice:
    """The episodes that this replica plays."""
    return slice(*(total * edge // placement.replicas for edge in (placement.replica, placement.replica + 1)))


def score(
    rollouts: list[Rollout], rewards: Rewards, encoder: ChatEncoder, placement: Placement | None = None
) -> list[Rollout]:
    """All rewards but the judge's. A replica checks the episodes that it played, since only it has their state."""
    rows, episodes = [rollout.row for rollout in rollouts], [rollout.episode for rollout in rollouts]
    own = own_slice(placement, len(rollouts)) if placement else slice(None)
    found: list[float] | RewardError
    try:
        found = rewards.checked(rows[own], episodes[own])
    except RewardError as error:  # every rank must stop, and save, together
        found = error
    checked: list[float] = []
    for part in placement.collect(found) if placement else [found]:
        if isinstance(part, RewardError):
            raise part
        checked += part
    modelled = rewards.modelled(rows, episodes, continued=not encoder.template)
    for rollout, *parts in zip(rollouts, checked, modelled, strict=True):
        rollout.reward = sum(parts)
    return rollouts


def tool_metrics(episode: Episode) -> dict[str, float]:
    return {"turns": episode.turns, "tool_errors": sum(call.failed for call in episode.calls)}


def summarise(rollouts: list[Rollout], *, tools: bool = False) -> dict[str, float]:
    """The mean negative log-probability of the sampled tokens estimates the entropy."""
    metrics = {
        "length": statistics.fmean(len(rollout.example.targets) for rollout in rollouts),
        "finished": statistics.fmean(rollout.finished for rollout in rollouts),
        "distinct": len({rollout.episode.transcript.strip() for rollout in rollouts}) / len(rollouts),
        "entropy": -statistics.fmean(value for rollout in rollouts for value in rollout.example.columns["engine"]),
    }
    used = [tool_metrics(rollout.episode) for rollout in rollouts if tools]
    return metrics | {name: statistics.fmean(each[name] for each in used) for first in used[:1] for name in first}
