"""Whether a model calls the right tools with the right arguments, and calls none where none is needed."""

from tutelage.evals.matching import calls
from tutelage.evals.results import Metric, Output, Results, Score


def needs_call(output: Output) -> bool:
    return bool(calls(output.expected))


def right_tool(results: Results) -> Score | None:
    return results.share(
        lambda out: [c[0] for c in calls(out.written)] == [c[0] for c in calls(out.expected)], needs_call
    )


def right_arguments(results: Results) -> Score | None:
    return results.share(results.is_right, among=needs_call)


def needless_calls(results: Results) -> Score | None:
    return results.share(lambda output: calls(output.written), among=lambda output: not needs_call(output))


METRICS = [
    Metric("right_tool", "Right tool", ".1%", ("tool calls",), right_tool, priority=2),
    Metric("right_arguments", "Right tool and arguments", ".1%", ("tool calls",), right_arguments, priority=4),
    Metric("needless_calls", "Needless calls", ".1%", ("tool calls",), needless_calls, priority=2, sign=-1),
]
