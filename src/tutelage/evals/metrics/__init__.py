"""The metrics, in the order of a report's table. To add one, write its file and list it here."""

from tutelage.evals.metrics import (
    agreement,
    exact_match,
    judged,
    loss,
    pair_accuracy,
    perplexity,
    reward,
    task_accuracy,
    teacher_kl,
)

_FILES = teacher_kl, loss, perplexity, task_accuracy, judged, exact_match, reward, pair_accuracy, agreement
METRICS = {metric.name: metric for file in _FILES for metric in file.METRICS}
