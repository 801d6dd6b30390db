"""The demo: the main job, on bundled data."""

import textwrap
from importlib.resources import as_file, files
from pathlib import Path

import tutelage
from tutelage.console import Terminal
from tutelage.train.folder import latest_record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECLINE = "Sorry, I don't know that. A member of the Pedalo team can help you."
UNANSWERED = "Can I take my dog?"
SHOWN = 3


def tune(out: Path) -> str:
    """Tune the model, and return its answers before and after, with the verdict."""
    Terminal().say(
        "Teaching a model the support desk of Pedalo, an invented bicycle-rental app. The data is model-written."
    )
    earlier = latest_record(out).get("options")  # a run resumes only with the options that it began with
    decline = earlier.get("decline") if earlier else DECLINE
    with as_file(files("tutelage") / "bundled/support_desk.csv") as data:
        result = tutelage.sft(data, model=MODEL, decline=decline, out=out, resume=True)
    if not result.verdict:  # the run has said why
        return f"Saved in {result.out}."
    parts = ["", "Questions that it was not trained on:", ""]
    for sample in result.verdict.samples[:SHOWN]:
        parts.append(_labelled(Question=sample.prompt, Before=sample.against or "", After=sample.answer))
    answer = tutelage.load(result.out).chat(UNANSWERED, max_tokens=64)
    parts += ["A question that no row answers:", "", _labelled(Question=UNANSWERED, After=answer)]
    return "\n".join([*parts, str(result.verdict), "", f"The full report: {result.report}"])


def _labelled(**texts: str) -> str:
    return "".join(
        textwrap.fill(text, 100, initial_indent=f"{label:10}", subsequent_indent=" " * 10, max_lines=3) + "\n"
        for label, text in texts.items()
    )
