"""Runs Tutelage beside its peers, one at a time, and prints Markdown tables. docs/performance.md has the method."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import agents
import busy
import distillation
import documents
import families
import kills
import learning
import load
import loop
import memory
import peak
import preference_signals
import pretraining
import reading
import scoreboard
import scoring
import tasks
import torch
import training
from common import THREADS, Comparison

import tutelage


def _parts(data: Path, model: str, scratch: Path, precision: str) -> dict[str, Callable[[], list[Comparison] | None]]:
    """Timed training comes first: a process's peak memory starts from that of the one that launched it."""

    def beside_llama_cpp(part: str) -> list[Comparison] | None:
        import quality
        import serving

        gguf = tutelage.export(model, gguf=scratch / "model.gguf", quant="none", overwrite=True)
        if part == "serving":
            return serving.compare(model, gguf)
        return quality.compare(model, data / "wikitext2/wiki.test.raw", gguf)

    def tuned() -> list[Comparison]:
        import serving

        found = []
        for folder, asked in tasks.unseen_prompts(data, scratch):
            gguf = tutelage.export(folder, gguf=scratch / "tuned.gguf", quant="none", overwrite=True)
            found += serving.compare(str(folder), gguf, works={"int8": [serving.OWN_TASK]}, asked=asked)
        return found

    def starting() -> list[Comparison]:
        import startup

        return startup.compare(model)

    timed, dolly = (data, model, scratch, precision), data / "dolly/dolly_4000.jsonl"
    return {
        "banking77": partial(training.sft, data / "banking77/train.csv", model, 256, scratch, precision),
        "dolly": partial(training.sft, dolly, model, 64, scratch, precision),
        "full": partial(training.sft, dolly, model, 48, scratch, precision, full=True),
        "pretraining": partial(training.pretrain, data, scratch, precision),
        **{stage: partial(training.preferences, *timed, stage) for stage in ("reward", "dpo")},
        **{f"sft-{family}": partial(families.sft, *timed, family) for family in families.SHAPES},
        "reading": partial(reading.measure, model, scratch),
        "savers": partial(memory.savers, data, scratch),
        "zero": partial(memory.zero, data),
        "grpo": partial(training.grpo, *timed),
        "grpo-tools": partial(agents.step, scratch, model, precision),
        "ppo": partial(training.ppo, *timed),
        **{part: partial(beside_llama_cpp, part) for part in ("serving", "quality")},
        **{f"serving-{family}": partial(families.serve, model, scratch, family) for family in families.SHAPES},
        "busy": partial(busy.measure, *timed),
        "startup": starting,
        "peak": partial(peak.compare, data, model, scratch),
        "presets": partial(pretraining.presets, data, scratch),
        "scoring": partial(scoring.compare, data, model, scratch),
        **{f"distill-{kind}": partial(distillation.compare, data, scratch, kind) for kind in distillation.PAIRS},
        "kills": partial(kills.compare, scratch),
        "load": partial(load.load, data, model, scratch),
        **{f"task-{task.__name__.replace('_', '-')}": partial(task, data, model, scratch) for task in tasks.TASKS},
        "serving-tuned": tuned,
        **{f"generate-{name}": partial(part, data, model, scratch) for name, part in documents.PARTS.items()},
        "learn-sentiment": partial(learning.sentiment, data, scratch),
        "learn-rule": partial(learning.rule, data, model, scratch, "int8"),
        "learn-rule-exact": partial(learning.rule, data, model, scratch, "exact"),
        "learn-agent": partial(agents.learn, scratch),
        "learn-judge": partial(agents.judge, scratch, model),
        "learn-people": partial(learning.people, data, model, scratch),
        "people-signals": partial(preference_signals.measure, data),
        "people-passages": partial(preference_signals.with_the_model, data),
        **{f"learn-{stage}": partial(learning.offline, data, model, scratch, stage) for stage in ("dpo", "kto")},
        **{f"loop-{rule}": partial(loop.loop, data, model, scratch, rule) for rule in loop.RULES},
    }


def main() -> None:
    names = list(_parts(Path(), "", Path(), ""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--precision", choices=["auto", "fp32", "bf16"], default="auto", help="of timed training, on both sides"
    )
    parser.add_argument("--keep", type=Path, help="a folder for tuned models and figures; later runs add to them")
    parser.add_argument("--chart", type=Path, help="an SVG file in which to draw the table")
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder:
        (scratch := arguments.keep or Path(folder)).mkdir(exist_ok=True)
        for name, part in _parts(arguments.data, arguments.model, scratch, arguments.precision).items():
            if name in arguments.only:
                scoreboard.add(scratch, part() or [])
        scoreboard.show(scratch, arguments.chart)


if __name__ == "__main__":
    main()
