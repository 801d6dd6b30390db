"""Negative log-likelihood of the rows' answers, in nats per token."""

from tutelage.evals.results import Metric, Results, Score


def loss(results: Results) -> Score:
    return results.mean(lambda output: -sum(map(sum, output.logprobs)), lambda output: sum(map(len, output.logprobs)))


METRICS = [
    Metric("loss", "Loss", ".3f", ("answers", "text"), loss, priority=1, sign=-1),
    Metric("corrections", "Loss on corrections", ".3f", (), loss, sign=-1),  # `improve` picks the rows
    Metric("earlier", "Loss on earlier data", ".3f", (), loss, sign=-1),
]
