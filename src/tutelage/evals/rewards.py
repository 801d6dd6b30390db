"""The verdict on prompts: each model answers them as it would be served, and a reward scores the answers."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tutelage.backends import choose_device
from tutelage.data.examples import encode_rows
from tutelage.data.rows import Row
from tutelage.data.split import by_prompt
from tutelage.engine.sampling import Sampling
from tutelage.evals.drift import NO_CHATS, GeneralChats
from tutelage.evals.intervals import grouped_share, wins
from tutelage.evals.marks import SAMPLES, chunks, in_common, load
from tutelage.evals.verdict import Metric, Sample, Verdict
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import Rollout, choose_max_tokens, roll_out, score

Answers = dict[int, Rollout]  # by the index of the row


def judge_rewards(model: Model, rows: list[Row], options: EvalOptions) -> Verdict:
    """The random numbers are the same for both models, and not those that chose a run's best step."""
    rewards = Rewards(options.reward, rows)
    for scorer in rewards.load():
        scorer.to(choose_device(options.device)).compute_in(torch.float32)
    before, old, chats = (
        _answers(options.against, rows, rewards, None, options) if options.against else (None, None, NO_CHATS)
    )
    verdict, new, general = _answers(model, rows, rewards, chats, options)
    shared = in_common(new, old)
    groups = by_prompt(rows, shared)

    def mean(value: Callable[[Rollout], float]) -> Metric:
        ours, theirs = ([sum(value(side[i]) for i in group) for group in groups] for side in (new, old or new))
        return Metric.of_sums(ours, theirs if old else None, list(map(len, groups)))

    verdict = replace(
        verdict,
        rows=len(shared),
        reward=mean(lambda rollout: rollout.reward),
        finished=mean(lambda rollout: rollout.finished),
        length=mean(lambda rollout: len(rollout.example.targets)),
        samples=[
            Sample(rows[i].messages[-1]["content"], rows[i].expected or "", new[i].text, old[i].text if old else None)
            for i in shared[:SAMPLES]
        ],
    )
    if not (before and old):
        return verdict
    rate = grouped_share([[wins(new[i].reward, old[i].reward) for i in group] for group in groups])
    return replace(verdict, against=before.model, win_rate=Metric.over_chance(rate), drift=general.drift_from(chats))


def _answers(
    model: Model, rows: list[Row], rewards: Rewards, chats: GeneralChats | None, options: EvalOptions
) -> tuple[Verdict, Answers, GeneralChats]:
    assistant, max_length = load(model, options)
    encoder = assistant.encoder
    max_tokens = choose_max_tokens(options.max_tokens, encoder, max_length)
    encoded = encode_rows(rows, encoder, max_length, room=max_tokens).announce("held-out")
    prompts, rollouts = list(zip(encoded.rows, encoded.examples, strict=True)), []
    for chunk in chunks(len(prompts), assistant.engine):
        sampling = Sampling(options.temperature, seed=hash((options.seed, -2, chunk.start)))
        rollouts += score(roll_out(assistant.engine, encoder, prompts[chunk], max_tokens, sampling), rewards, encoder)
    answers = dict(zip(encoded.places_in(rows), rollouts, strict=True))
    return Verdict(assistant.name, None, assistant.quant, 0), answers, GeneralChats.scored_by(assistant, chats)
