"""Temperature scaling of a label model's probabilities (Guo et al., 2017)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tutelage.console import Reporter, count
from tutelage.data.rows import Row
from tutelage.data.task_kind import final_answer
from tutelage.engine.classifier import log_softmax
from tutelage.engine.llm import LLM
from tutelage.formats.generation_config import save_label_temperature
from tutelage.options import LoadOptions

TEMPERATURES = np.geomspace(1 / 20, 20, 601)
PRIOR_SPREAD = 0.5  # of log(temperature). With no prior, a few rows that are all right would drive it to 0.


def calibrate(folder: Path, rows: Sequence[Row], options: LoadOptions, reporter: Reporter) -> None:
    """Fit the temperature on rows that the model was not trained on, as it will be served, and store it with it."""
    llm = LLM(folder, options, reporter)
    if not (classifier := llm.classifier):
        return
    asked = [(llm.encoder.prompt(row.prompt), final_answer(row)) for row in rows]
    room = llm.engine.max_seq_len - classifier.longest
    usable = [(prompt, label) for prompt, label in asked if label in classifier.root.labels and len(prompt) <= room]
    reads = [
        (*classifier.read(prompt, fork), place) for prompt, label in usable for fork, place in classifier.path(label)
    ]
    if reads:
        llm.answers([reply for reply, _, _ in reads])
        temperature = fit_temperature([(reader.logits, place) for _, reader, place in reads])
        save_label_temperature(folder, temperature)
        reporter.say(f"Calibrated on {count(len(usable), 'held-out row')}: a temperature of {temperature:.2f}.")


def fit_temperature(choices: Sequence[tuple[np.ndarray, int]]) -> float:
    """The temperature of highest posterior, given each choice's logits and the place of its right token."""
    likelihood = sum(log_softmax(logits / TEMPERATURES[:, None])[:, right] for logits, right in choices)
    prior = -((np.log(TEMPERATURES) / PRIOR_SPREAD) ** 2) / 2
    return round(float(TEMPERATURES[np.argmax(prior + likelihood)]), 3)
