"""The metrics, in the order of a report's table. To add one, write its file and name it here."""

from importlib import import_module

from tutelage.evals.results import Metric

_FILES = (
    "teacher_kl loss perplexity task_accuracy judged exact_match classes tool_calls fields free_text forgetting rivals "
    "grounded reward pair_accuracy agreement"
)
METRICS: dict[str, Metric] = {m.name: m for file in _FILES.split() for m in import_module(f".{file}", __name__).METRICS}
