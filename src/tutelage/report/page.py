"""Writes the report page. It has no scripts, loads nothing, and escapes all text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jinja2
import leather
import numpy as np

from tutelage.errors import UserError
from tutelage.evals.report import EvalReport
from tutelage.formats.files import write_text

MAX_POINTS = 120
MAX_VALUE = 1e15  # leather fails to round a much larger tick
_CURVES = ("training", "", "#8fa6c4"), ("held-out", "eval_", "#d9662b")
_RL_PLOTS = {
    "Reward": "reward",
    "KL from the starting model, in nats an answer,": "kl",
    "Tokens in an answer": "length",
}


def check_is_report(path: Path) -> None:
    """Only a report may be written over."""
    if path.exists() and not (path.is_file() and b"<title>Tutelage report</title>" in path.read_bytes()):
        raise UserError(f"{path} already exists, and is not a report. Choose another name.")


def write_report(
    path: Path,
    verdict: EvalReport | None,
    record: dict[str, Any] | None = None,
    metrics: Sequence[dict[str, Any]] = (),
    step_samples: Sequence[dict[str, Any]] = (),
) -> None:
    """`record` and `metrics` are a run's run.json and metrics.jsonl."""
    plots = _RL_PLOTS if any("reward" in line for line in metrics) else {"Loss": "loss"}
    charts = {title: _chart(metrics, key) for title, key in plots.items()}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        verdict=verdict, record=record, metrics=metrics, step_samples=step_samples, charts=charts
    )
    write_text(path, page)


def _chart(metrics: Sequence[dict[str, Any]], key: str) -> str:
    """The SVG elements of a metric's curves, if it has any. A long curve is drawn as the means of adjacent points."""
    chart, drawn = leather.Chart(), list[float]()
    for name, prefix, colour in _CURVES:
        points = np.array([(line["step"], line.get(prefix + key)) for line in metrics], float).reshape(-1, 2)
        if len(points := points[np.isfinite(points[:, 1])].clip(-MAX_VALUE, MAX_VALUE)):
            means = [run.mean(0).tolist() for run in np.array_split(points, min(len(points), MAX_POINTS))]
            (chart.add_line if means[1:] else chart.add_dots)(means, None, None, name, colour)
            drawn += [value for _, value in means]
    if not drawn:
        return ""
    if max(drawn) - min(drawn) < 1e-3 * (size := max(1, abs(drawn[0]))):  # leather finds no ticks for a flat curve
        chart.add_y_scale(drawn[0] - size / 10, drawn[0] + size / 10)
    return ElementTree.tostring(chart.to_svg_group(720, 280), "unicode")
