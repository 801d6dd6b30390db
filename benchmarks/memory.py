"""What each memory saver and each ZeRO stage saves and costs. Every figure is from a process of its own."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from common import TUTELAGE, print_table, run

from tutelage.batch import Example
from tutelage.console import SILENT, Reporter
from tutelage.distributed import world
from tutelage.distributed.launch import on_ranks
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.defaults import resolve
from tutelage.methods.stages import SFT
from tutelage.options import SftOptions
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.memory import plan_memory
from tutelage.train.trainable_model import TrainableModel
from tutelage.train.trainer import Trainer

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-360M-Instruct", 513
SAVERS = {
    "LoRA, fp32": {"precision": "fp32", "steps": 8},
    "LoRA, fp32, compressed": {"precision": "fp32", "steps": 8, "saver": "compress"},
    "LoRA, bf16": {},
    "LoRA, bf16, compressed": {"saver": "compress"},
    "LoRA, bf16, checkpointed": {"saver": "checkpoint"},
    "QLoRA int8, bf16": {"quant": "int8"},
    "QLoRA int4, bf16": {"quant": "int4"},
    "Full, bf16": {"full": True},
}


@on_ranks
def _steps(text: str, options: SftOptions, _: Reporter) -> dict:
    """Steps of one row for each rank. The first is not timed."""
    source = locate(options.model)
    config, encoder = load_config(source), load_encoder(source)
    options, tokens = resolve(SFT, options, config, 1), encoder.tokenizer.ids(Path(text).read_text("utf-8")[:100_000])
    rows = (Example(tokens[at : at + LENGTH], list(range(1, LENGTH))) for at in range(0, len(tokens), LENGTH))
    plan = plan_memory(config, options, LENGTH)
    placement = TrainableModel(source, encoder, encoder, options, plan=plan).trainable()
    trainer = Trainer(placement, negative_log_likelihood, steps=options.steps, lr=options.lr, seed=0)
    losses, ends = [], []
    for _ in range(options.steps):
        losses.append(trainer.update([next(rows) for _ in range(world.size())])["loss"])
        ends.append(time.perf_counter())
    peak, kept = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), 0
    if world.size() == 1:
        with torch.profiler.profile(profile_memory=True) as profile:
            graph = negative_log_likelihood(placement.model, *placement.batches([next(rows)], training=True))
        kept = sum(event.self_cpu_memory_usage for event in profile.key_averages()) * graph[0].requires_grad
    state = [
        *placement.model.parameters(),
        *placement.model.buffers(),
        *(weight.grad for weight in placement.model.parameters() if weight.requires_grad),
    ]
    state += [tensor for tensors in trainer.optimizer.state.values() for tensor in tensors.values()]
    state_bytes = sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in state)
    speed = world.size() * (LENGTH - 1) * (len(ends) - 1) / (ends[-1] - ends[0])
    peak, state_bytes = (max(world.all_gather(value)) for value in (peak, state_bytes))
    return {"peak": peak, "estimate": plan.bytes, "kept": kept, "state": state_bytes, "speed": speed, "losses": losses}


def _measured(text: Path, settings: dict) -> dict:
    return run([sys.executable, __file__, text, json.dumps({"steps": 3, "precision": "bf16"} | settings)]).json()


def _cells(found: dict, *names: str) -> list[str]:
    return [*(f"{found[name] / 1e6:,.0f}" for name in names), f"{found['speed']:.0f}"]


def savers(data: Path, scratch: Path) -> None:
    text = data / "wikitext2/wiki.test.raw"
    found = {name: _measured(text, settings) for name, settings in SAVERS.items()}
    table = [[name, *_cells(own, "peak", "estimate", "kept")] for name, own in found.items()]
    print_table(f"Savers on {MODEL}", [["MB", "Peak", "Estimate", "Saved activations", "Tokens/s"], *table])
    for name in list(found)[:2]:
        print(f"{name}: {' '.join(f'{loss:.4f}' for loss in found[name]['losses'])}")
    (rows := scratch / "some.txt").write_text(text.read_text("utf-8")[:8000], "utf-8")
    for quant in "none", "int4":
        flags = ["--steps", 2, "--batch-size", 1, "--eval-rows", 0, "--quant", quant]
        flags += ["--out", scratch / "saver", "--overwrite"]
        print(f"`sft --quant {quant}`: {run([*TUTELAGE, 'sft', rows, *flags]).peak_mb * 2**20 / 1e6:,.0f} MB")


def zero(data: Path) -> None:
    settings = {"full": True, "dp": 2, "steps": 2, "saver": "checkpoint", "memory": 99}
    found = [_measured(data / "wikitext2/wiki.test.raw", settings | {"zero": stage}) for stage in range(4)]
    table = [[f"ZeRO {stage}", *_cells(own, "state", "peak", "estimate")] for stage, own in enumerate(found)]
    print_table(
        f"Two ranks on {MODEL}",
        [["MB a rank", "Weights, gradients and moments", "Peak", "Estimate", "Tokens/s"], *table],
    )


if __name__ == "__main__":
    options = SftOptions(model=MODEL, out="", eval_rows=0, **json.loads(sys.argv[2]))
    print(json.dumps(_steps(sys.argv[1], options, SILENT)))
