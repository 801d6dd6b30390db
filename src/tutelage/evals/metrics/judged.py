"""How often a judge prefers the model's answer to the baseline's."""

from tutelage.evals.results import Metric, Results, Score


def judged(results: Results) -> Score:
    return results.win_rate(lambda i: results.new[i].values["won"])


METRICS = [Metric("judged", "Preferred by the judge", ".1%", ("judge",), judged, priority=1)]
