"""Runs every stage and the server on a GPU, at a real model's size, and sets the memory taken beside the estimate."""

import argparse
import math
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import openai
import torch
from common import print_table, server
from gpu_models import SHAPES, make, words
from gpu_training import peak, train
from public_data import write

import tutelage
from tutelage.train.memory import MemoryPlan


def _stages(model: Path, scratch: Path, memory: float) -> Iterator[list[str]]:
    def rows(name: str, **sizes: int) -> Path:
        made = [{column: words(size) for column, size in sizes.items()} for _ in range(64)]
        labels = [{"label": bool(number % 2)} if name == "rated" else {} for number in range(64)]
        return write(scratch / f"{name}.jsonl", map(dict.__or__, made, labels))

    chats, rated = rows("chats", prompt=100, completion=400), rows("rated", prompt=100, completion=400)
    pairs, prompts = rows("pairs", prompt=100, chosen=200, rejected=200), rows("prompts", prompt=100)
    (text := scratch / "text.txt").write_text(words(2**15))
    online = {"reward": lambda *_: random.random(), "max_tokens": 100, "max_same": 1.0, "max_kl": 1e9}
    stages = {
        "sft": (tutelage.sft, chats, {"replay": 0}),
        "sft --quant int4": (tutelage.sft, chats, {"replay": 0, "quant": "int4"}),
        "sft --full": (tutelage.sft, chats, {"replay": 0, "full": True}),
        "pretrain": (tutelage.pretrain, text, {}),
        "reward": (tutelage.reward, pairs, {}),
        "dpo": (tutelage.dpo, pairs, {}),
        "kto": (tutelage.kto, rated, {}),
        "distill": (tutelage.distill, rows("texts", text=500), {"teacher": str(model)}),
        "grpo": (tutelage.grpo, prompts, online | {"batch_size": 8}),
        "ppo": (tutelage.ppo, prompts, online),
    }
    for name, (stage, data, settings) in stages.items():
        with patch.object(MemoryPlan, "__str__", autospec=True, side_effect=MemoryPlan.__str__) as shown:
            try:
                steps = train(stage, data, model, **{"steps": 3, "batch_size": 16, "memory": memory} | settings)
            except (tutelage.UserError, torch.OutOfMemoryError) as error:
                yield [name, str(error)[:100], "", ""]
                continue
        assert len(steps.losses) == 3 and all(map(math.isfinite, steps.losses)), steps.losses
        plan = shown.call_args.args[0]
        yield [name, f"{plan.tokens:,} tokens, saver {plan.saver}", f"{plan.bytes / 1e9:.1f} GB", peak()]


def _serve(model: Path) -> None:
    with server(model, "auto", "--cache-mb", 1024, "--workspace", model.with_suffix(".ratings")) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-")
        answers = client.completions.create(model="-", prompt=words(300), max_tokens=40, n=3, logit_bias={"0": -100})
        assert answers.usage and answers.usage.completion_tokens == 120


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--memory", type=float, default=24, help="gigabytes, as on a card of that size")
    parser.add_argument("--folder", type=Path, help="keeps the model for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, table = make((arguments.folder or Path(scratch)) / arguments.shape), []
        torch.cuda.set_per_process_memory_fraction(min(1, 1e9 * arguments.memory / torch.cuda.mem_get_info()[1]))
        for row in _stages(model, Path(scratch), arguments.memory):
            print(" | ".join(row), flush=True)
            table.append(row)
        torch.cuda.empty_cache()
        _serve(model)
    print_table(f"{arguments.shape}, which also serves", [["Stage", "Micro-batch", "Estimate", "Peak"], *table])


if __name__ == "__main__":
    main()
