"""Evaluation on prompts: each model samples an answer to each, and a reward scores it."""

import torch

from tutelage.backends import choose_device
from tutelage.console import Reporter
from tutelage.data.examples import encode_rows
from tutelage.data.rows import Row
from tutelage.engine.llm import LLM
from tutelage.engine.sampling import SamplingParams
from tutelage.evals.report import EvalReport
from tutelage.evals.results import Output, Outputs, Sample
from tutelage.evals.runner import chunks, max_length, run_models
from tutelage.formats.hub import Model
from tutelage.options import EvalOptions
from tutelage.rl.rewards import Rewards
from tutelage.rl.rollouts import Rollout, choose_max_tokens, roll_out, score


def evaluate_rewards(model: Model, rows: list[Row], options: EvalOptions, reporter: Reporter) -> EvalReport:
    """Both models get the same seeds, which differ from those that chose a run's best step."""
    rewards = Rewards(options.reward, rows)
    for scorer in rewards.load():
        scorer.to(choose_device(options.device)).compute_in(torch.float32)

    def predict(llm: LLM, _: object) -> Outputs:
        encoder, engine, length = llm.encoder, llm.engine, max_length(llm, options)
        max_tokens = choose_max_tokens(options.max_tokens, encoder, length)
        encoded = encode_rows(rows, encoder, length, room=max_tokens).announce("held-out", reporter)
        prompts, rollouts = list(zip(encoded.rows, encoded.examples, strict=True)), []
        for chunk in chunks(len(prompts), reporter, engine):
            sampling = SamplingParams(options.temperature, seed=hash((options.seed, -2, chunk.start)))
            rollouts += score(roll_out(engine, encoder, prompts[chunk], max_tokens, sampling), rewards, encoder)
        return dict(zip(encoded.places_in(rows), map(_output, rollouts), strict=True))

    return EvalReport.of("reward", run_models(model, rows, options, reporter, predict))


def _output(rollout: Rollout) -> Output:
    sample = Sample(rollout.row.messages[-1]["content"], rollout.row.expected or "", rollout.text)
    values = {"reward": rollout.reward, "finished": rollout.finished, "length": len(rollout.example.targets)}
    return Output(sample=sample, values=values)
