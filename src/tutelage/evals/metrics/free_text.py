"""For free text: overlap with the row's answer (chrF; Popović, 2015), and answers that loop or never end."""

import zlib

from tutelage.evals.matching import as_text
from tutelage.evals.results import Metric, Output, Results, Score

LOOP_RATIO = 3  # prose compresses to about half its size, and a loop far further
_NOTE = "chrF is the overlap in character sequences with the row's answer, from 0 to 100. It does not check facts."


def chrf(results: Results) -> Score | None:
    from sacrebleu import sentence_chrf  # slow to import

    if not (answered := results.answered()).new:
        return None
    return answered.mean(lambda output: sentence_chrf(as_text(output.written), [as_text(output.expected)]).score)


def _compression(text: str) -> float:
    return len(data := text.encode(errors="replace")) / len(zlib.compress(data))


def runs_away(output: Output) -> bool:
    """The row's own answer may be long, or as repetitive as a table, so the written one must be well beyond it."""
    expected, written = as_text(output.expected), as_text(output.written)
    never_ends = "finish_reason" in output.written and (not written or len(written) > 2 * len(expected))
    return never_ends or _compression(written) > max(LOOP_RATIO, 1.5 * _compression(expected))


METRICS = [
    Metric("chrf", "Overlap (chrF)", ".1f", ("free text", "short answers"), chrf, priority=3, note=lambda _: _NOTE),
    Metric("runaway", "Loops or never ends", ".1%", ("free text",), lambda results: results.share(runs_away), sign=-1),
]
