"""Writes the page. It has no scripts, loads nothing, and escapes every text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tutelage.errors import UserError
from tutelage.evals.verdict import Verdict
from tutelage.formats.files import write_text
from tutelage.report import chart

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
    verdict: Verdict | None,
    record: dict[str, Any] | None = None,
    metrics: Sequence[dict[str, Any]] = (),
    step_samples: Sequence[dict[str, Any]] = (),
) -> None:
    """`record` and `metrics` are a run's run.json and metrics.jsonl."""

    def curve(key: str) -> list[chart.Point]:
        return [(line["step"], line[key]) for line in metrics if line.get(key) is not None]

    plots = _RL_PLOTS if curve("reward") else {"Loss": "loss"}
    charts = {
        title: chart.chart({"training": curve(key), "held-out": curve(f"eval_{key}")}) for title, key in plots.items()
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        verdict=verdict, record=record, metrics=metrics, step_samples=step_samples, charts=charts, frame=chart
    )
    write_text(path, page)
