"""Eight random adapters of rank 16 on one base, beside one that is merged: memory, and the speed of 16 streams.

It runs on one thread and counts processor time, so other work on the machine changes little.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import print_table, run, spread

MODEL, ADAPTERS, STREAMS, TOKENS, RUNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 16, 64, 5


def make_adapters(folders: list[Path]) -> None:
    import torch

    from tutelage.formats.hf_model import load_model
    from tutelage.formats.hub import locate
    from tutelage.formats.peft import save_adapter
    from tutelage.models.lora import add_lora

    add_lora(model := load_model(base := locate(MODEL)), rank=16, seed=0)
    for folder in folders:
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            torch.nn.init.normal_(weight, std=0.01)
        save_adapter(folder, model, base, {})


def measure(workspace: str, *folders: str) -> None:
    """In a process of its own, which holds the models as the server does."""
    from tutelage.console import SILENT
    from tutelage.engine.sampling import Sampler
    from tutelage.options import ServeOptions
    from tutelage.server.launch import ServedModels

    llms = ServedModels(folders, ServeOptions(workspace=workspace, device="cpu"), SILENT).all()
    owners = [llms[stream % len(llms)] for stream in range(STREAMS)]
    endless = dict.fromkeys(llms[0].encoder.stop_ids, -100)
    replies = [
        llm.continuation([1000 + seed], Sampler(llm.sampling(seed=seed, logit_bias=endless)), TOKENS)
        for seed, llm in enumerate(owners)
    ]
    began = time.process_time()
    llms[0].answers(replies)
    speed = sum(reply.tokens for reply in replies) / (time.process_time() - began)
    print(json.dumps({"mb": psutil.Process().memory_info().rss / 2**20, "speed": speed}))


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        make_adapters(folders := [Path(home, f"adapter-{number}") for number in range(ADAPTERS)])
        sides = {"One, merged": folders[:1], f"{ADAPTERS}, on one base": folders}
        command, one_thread = [sys.executable, __file__, home], {"OMP_NUM_THREADS": "1"}
        runs = [[run([*command, *own], one_thread).json() for own in sides.values()] for _ in range(RUNS)]
    rows = [
        [name, *(spread(each[key] for each in own) for key in ("mb", "speed"))]
        for name, own in zip(sides, zip(*runs, strict=True), strict=True)
    ]
    print_table(f"{STREAMS} streams", [["Adapters", "Resident MB", "Tokens a second"], *rows])


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
