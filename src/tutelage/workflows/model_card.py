"""A model's card for the Hugging Face Hub. It gives a run's method and figures, and none of its rows or paths."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import ModelCardData

from tutelage.evals.report import EvalReport
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import Source
from tutelage.formats.quantized import stored_bits
from tutelage.formats.record import Record, read_record

_SHOWN_OPTIONS = "epochs", "steps", "batch_size", "lr", "lora_rank", "max_length", "seed"


def model_card(source: Source, repo: str) -> str:
    folder = source.folder.parent if source.base and source.folder.name == "adapter" else source.folder
    runs = list(_runs(folder))
    start = _start(runs[-1]) if runs else source.base and source.base.name
    base = start if start and not Path(start).is_absolute() else None  # a path is this machine's business
    bits, scores = stored_bits(source), load_config(source).scalar
    data = ModelCardData(
        base_model=base,
        library_name="peft" if source.base else "tutelage" if bits else "transformers",
        pipeline_tag="text-classification" if scores else "text-generation",
        tags=["tutelage", *dict.fromkeys(run["stage"] for run in reversed(runs))],
    )
    parts = [f"---\n{data.to_yaml()}\n---", f"# {_escaped(repo)}"]
    if base:
        parts.append(f"This model was made from [{_escaped(base)}](https://huggingface.co/{base}). See its licence.")
    use = f'```python\ntutelage.load_reward("{repo}")\n```' if scores else f"```sh\ntutelage serve {repo}\n```"
    parts += ["## Use", use, *["Its weights are in a quantized format that only Tutelage loads."] * bool(bits)]
    if runs:
        parts += ["## Training", "It went through these stages of Tutelage. The data is not published.", _stages(runs)]
    if runs and (verdict := runs[0].get("verdict")):
        report = replace(EvalReport.from_json(verdict), model="The model")
        parts += ["## Evaluation", f"{_escaped(report.headline)} Those rows were held out.", _table(report.table())]
    return "\n\n".join(parts) + "\n"


def _runs(folder: Path) -> Iterator[Record]:
    """The run that wrote a folder, then the one that wrote its starting model, and so on."""
    seen = set()  # a folder may since have been overwritten by a descendant
    while folder not in seen and (run := read_record(folder)):
        yield run
        seen.add(folder)
        if not (folder := Path(_start(run))).is_absolute():
            return


def _start(run: Record) -> str:
    """Empty for a model that was pretrained from nothing."""
    return next(iter(run["models"]), "")


def _stages(runs: list[Record]) -> str:
    rows = [["stage", *_SHOWN_OPTIONS]]
    for run in reversed(runs):
        values = (run["options"].get(name) for name in _SHOWN_OPTIONS)
        rows.append([run["stage"], *("" if value is None else f"{value:g}" for value in values)])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    heading, *body = ("| " + " | ".join(map(_escaped, row)) + " |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *body])


def _escaped(text: str) -> str:
    """As Markdown that shows the text itself."""
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
