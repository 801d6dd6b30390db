"""Evaluation on prompts: each model plays an episode of each, and a reward scores it."""

from dataclasses import replace

import torch

from tutelage.backends import choose_device
from tutelage.console import Reporter
from tutelage.data.examples import encode_rows
from tutelage.data.rows import Row
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.errors import UserError
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Results, Sample
from tutelage.evals.runner import chunks, max_length, run_models
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.episodes import Episode
from tutelage.rl.judge import Judge
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import Rollout, choose_max_tokens, roll_out, score, tool_metrics
from tutelage.rl.toolbox import Toolbox


def evaluate_rewards(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> EvalReport:
    """Both models get the same seeds, which differ from those that chose a run's best step."""
    rewards = Rewards(options.reward, rows, options.rubric)
    judge, toolbox = Judge.of(rewards, options, options.device, reporter), Toolbox.of(options, reporter)
    rows = toolbox.offered(rows) if toolbox else rows
    for scorer in rewards.load():
        scorer.to(choose_device(options.device)).compute_in(torch.float32)

    played: list[dict[int, Episode]] = []  # by each model, the baseline first

    def predict(llm: LLM, _: object) -> Outputs:
        encoder, engine, length = llm.encoder, llm.engine, max_length(llm, options)
        max_tokens = choose_max_tokens(options.max_tokens, encoder, length)
        encoded = encode_rows(rows, encoder, length, room=max_tokens).announce("held-out", reporter)
        prompts, rollouts = list(zip(encoded.rows, encoded.examples, strict=True)), []
        for chunk in chunks(len(prompts), reporter, engine):
            sampling = SamplingParams(options.temperature, seed=hash((options.seed, -2, chunk.start)))
            own = roll_out(engine, encoder, prompts[chunk], max_tokens, sampling, 0, toolbox, length)
            rollouts += score(own, rewards, encoder)
            for rollout in own:
                rollout.episode.state = None  # it may hold much, and only a reward reads it
        by_row = dict(zip(encoded.places_in(rows), rollouts, strict=True))
        played.append({i: rollout.episode for i, rollout in by_row.items()})
        return {i: _output(rollout, tools=bool(toolbox)) for i, rollout in by_row.items()}

    results = run_models(model, rows, options, reporter, predict)
    if not judge:
        return EvalReport.of("reward", results)
    _add_judgements(results, judge, *played)
    reason = f"The judge shares one point between the two models' answers to a prompt. {judge.account()}"
    return replace(EvalReport.of("reward", results), reason=reason)


def _add_judgements(results: Results, judge: Judge, old: dict[int, Episode], new: dict[int, Episode]) -> None:
    """A row that the judge fails on is left out."""
    indices = list(results.new)
    for i, scores in zip(indices, judge.compare([(results.rows[i], [old[i], new[i]]) for i in indices]), strict=True):
        if scores is None:
            del results.new[i]
            continue
        for side, value in zip((results.old, results.new), scores, strict=True):
            side[i].values["reward"] += judge.weight * value
    if not results.new:
        raise UserError(f"The judge has scored no row: {judge.last_failure}")


def _output(rollout: Rollout, *, tools: bool) -> Output:
    sample = Sample(rollout.row.messages[-1]["content"], rollout.row.expected or "", rollout.episode.transcript)
    values = {"reward": rollout.reward, "finished": rollout.finished, "length": len(rollout.example.targets)}
    return Output(sample=sample, values=values | (tool_metrics(rollout.episode) if tools else {}))
