"""The demo: the main job, on bundled data."""

import textwrap
from importlib.resources import as_file, files
from pathlib import Path

import tutelage
from tutelage.console import Terminal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOWN = 3


def tune(out: Path) -> str:
    """Tune the model, and return its answers before and after, with the verdict."""
    Terminal().say(
        "Teaching a model the support desk of Pedalo, an invented bicycle-rental app. The data is model-written."
    )
    with as_file(files("tutelage") / "bundled/support_desk.csv") as data:
        result = tutelage.sft(data, model=MODEL, out=out, resume=True)
    if not result.verdict:  # the run has said why
        return f"Saved in {result.out}."
    lines = ["", "Questions that it was not trained on:", ""]
    for sample in result.verdict.samples[:SHOWN]:
        for label, text in ("Question", sample.prompt), ("Before", sample.against or ""), ("After", sample.answer):
            lines.append(
                textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10, max_lines=3)
            )
        lines.append("")
    return "\n".join([*lines, str(result.verdict), "", f"The full report: {result.report}"])
