"""Perplexity of plain text, and bits per byte, which compares across tokenizers."""

import math

from tutelage.evals.results import Metric, Output, Results, Score


def _without_end(output: Output) -> list[float]:
    """A long file is cut into rows at arbitrary places, so a row's end token says nothing."""
    return [logprob for piece in output.logprobs for logprob in piece][:-1]


def perplexity(results: Results) -> Score | None:
    if any(row.text is None for row in results.rows) or not any(map(_without_end, results.new.values())):
        return None
    nats = results.mean(lambda output: -sum(_without_end(output)), lambda output: len(_without_end(output)))
    after, before, factor = (part and part.map(lambda value: math.exp(min(value, 700))) for part in nats)
    assert after
    return Score(after, before, factor.map(lambda value: before.value * (value - 1)) if before and factor else None)


def bits_per_byte(results: Results) -> Score:
    return results.mean(lambda output: -sum(output.logprobs[0]) / math.log(2), lambda output: output.values["bytes"])


METRICS = [
    Metric("perplexity", "Perplexity", ".2f", ("answers",), perplexity, sign=-1),
    Metric("bits_per_byte", "Bits a byte", ".3f", ("text",), bits_per_byte, sign=-1),
]
