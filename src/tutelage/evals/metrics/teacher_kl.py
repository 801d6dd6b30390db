"""KL(teacher || model), in nats per answer token."""

from tutelage.evals.results import Metric, Results, Score


def teacher_kl(results: Results) -> Score | None:
    if not (measured := [i for i, output in results.new.items() if "kl" in output.values]):
        return None
    return results.subset(measured).mean(lambda output: output.values["kl"], lambda output: output.values["kl_tokens"])


METRICS = [Metric("teacher", "KL from the teacher", ".3f", ("answers",), teacher_kl, priority=5, sign=-1)]
