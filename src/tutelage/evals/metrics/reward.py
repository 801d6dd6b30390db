"""The reward, length and ending of sampled answers."""

from tutelage.evals.intervals import wins
from tutelage.evals.results import Metric, Results, Score


def _mean(name: str, title: str, form: str, priority: int = 0) -> Metric:
    def compute(results: Results) -> Score | None:
        measured = all(name in output.values for output in results.new.values())
        return results.mean(lambda output: output.values[name]) if measured else None

    return Metric(name, title, form, ("reward",), compute, priority)


def win_rate(results: Results) -> Score | None:
    new, old = results.new, results.old
    return results.win_rate(lambda i: wins(new[i].values["reward"], old[i].values["reward"])) if old else None


def _note(score: Score) -> str:
    rate, interval = score.model.cells(".1%")
    return f"Its answer has the higher reward on {rate} of the prompts ({interval}); a tie counts half."


METRICS = [
    _mean("reward", "Reward", ".3f", priority=1),
    Metric("win_rate", "Win rate", ".1%", ("reward",), win_rate, note=_note),
    _mean("finished", "Finished", ".1%"),
    _mean("length", "Tokens", ".1f"),
    _mean("turns", "Turns", ".1f"),
    _mean("tool_errors", "Failed calls", ".2f"),
]
