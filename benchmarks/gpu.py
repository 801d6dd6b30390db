"""The GPU targets, on random weights at real sizes. It needs no network and no data, and a card of 80 GB."""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import gpu_peer
import torch
import triton.testing
from common import print_table
from gpu_models import make, words
from gpu_training import Steps, free, peak, train
from public_data import write

import tutelage
from tutelage.engine.engine import Request
from tutelage.engine.generate import generate
from tutelage.engine.sampling import SamplingParams
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate
from tutelage.train.memory import parameter_counts

PEAK_TFLOPS = 989  # of an H100 SXM or an H200, in dense bf16
Rows = Iterator[list[str]]


def agreement(scratch: Path) -> Rows:
    """The mean error of the engine's logits in bf16, in standard deviations, from transformers' in fp32."""
    for name in "Qwen3-0.6B", "Qwen3.5-0.8B", "Qwen3-4B":
        model, tokens, found = make(scratch / name), random.choices(range(1, 100_000), k=200), []
        with torch.no_grad():
            peer, ids = gpu_peer.load(model), torch.tensor([tokens], device="cuda")
            theirs, exact = (
                peer.to(dtype)(ids).logits[0, -21:-1].float().cpu() for dtype in (torch.bfloat16, torch.float32)
            )
        del peer
        free()

        def follow(logits: Any, found: list[Any] = found, tokens: list[int] = tokens) -> int:
            found.append(torch.tensor(logits))
            return tokens[len(found) - 21]

        tutelage.load(model, speculation="off").engine.complete([Request(tokens[:-20], follow, 20)])
        ours, theirs = (f"{(x - exact).abs().mean() / exact.std():.3f}" for x in (torch.stack(found), theirs))
        yield [f"Error of logits, {name}", ours, theirs, "", ""]


def decoding(scratch: Path) -> Rows:
    def rate(name: str, streams: int, quant: str = "auto") -> float:
        """Prompts of 256 tokens and answers of 512, at temperature 1. The prompts' time counts."""
        free()
        llm = tutelage.load(make(scratch / name), quant=quant, speculation="off")
        for _ in range(2):  # the first time compiles kernels and records graphs
            prompts, began = [random.choices(range(1, 300), k=256) for _ in range(streams)], time.perf_counter()
            generate(llm.engine, llm.encoder, prompts, 512, SamplingParams(), raw=True, ignore_eos=True)
        return streams * 512 / (time.perf_counter() - began)

    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    bandwidth = 2 * 2**30 / triton.testing.do_bench(lambda: target.copy_(source)) * 1e3
    size = 2 * sum(parameter_counts(load_config(locate(make(scratch / "Qwen3-4B"))))[:2])
    one, int4 = rate("Qwen3-4B", 1), rate("Qwen3-4B", 1, "int4")
    share = f"{one * size / bandwidth:.0%} of {bandwidth / 1e12:.2f} TB/s"
    yield ["Decoding, 1 stream, Qwen3-4B", f"{one:,.0f} tokens/s", "", share, "70%"]
    yield ["The same in INT4", f"{int4:,.0f} tokens/s", "", f"{int4 / one:.2f}x", "1.8x"]
    yield ["Decoding, 128 streams, Qwen3-8B", f"{rate('Qwen3-8B', 128):,.0f} tokens/s", "", "", "7,000"]
    yield ["Decoding, 1 stream, Qwen3.5-0.8B", f"{rate('Qwen3.5-0.8B', 1):,.0f} tokens/s", "", "", ""]


def full_training(scratch: Path) -> Rows:
    (text := scratch / "text.txt").write_text(words(7 * 64 * 1025))
    for name in "Qwen3-0.6B", "Qwen2.5-1.5B":
        config = load_config(locate(model := make(scratch / name)))
        steps = train(tutelage.pretrain, text, model, full=True, max_length=1025, batch_size=64, steps=6)
        attention = sum(layer.mixer.heads * layer.mixer.head_dim for layer in config.layers) * 1024  # it is causal
        rate = steps.rate(2) * 1024 / 1025
        share = rate * 6 * (sum(parameter_counts(config)[:2]) + attention) / PEAK_TFLOPS / 1e12
        ours = f"{rate:,.0f} tokens/s in {peak()}"
        yield [f"Full training, {name}", ours, "", f"{share:.0%} of peak", "45%"]


def _lottery(answer: str, row: Any) -> float:
    return random.random()


def grpo(scratch: Path) -> Rows:
    """8 prompts of 64 tokens, with 8 answers of 128 tokens to each."""
    model, prompts = make(scratch / "Qwen3-0.6B"), [{"prompt": words(64)} for _ in range(200)]
    settings = {"reward": _lottery, "steps": 10, "batch_size": 8, "group_size": 8, "max_tokens": 128}
    settings |= {"max_same": 1.0, "max_kl": 1e9}  # the guards would stop a random model
    ends = train(tutelage.grpo, write(scratch / "prompts.jsonl", prompts), model, **settings).ends
    free()
    peer = gpu_peer.grpo(model, 8, 8, 64, [128] * 3)
    ours, theirs = (ends[-1] - ends[1]) / 8, (peer[-1] - peer[0]) / 2
    yield ["A GRPO step, Qwen3-0.6B", f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x", "5x"]


def sft(scratch: Path) -> Rows:
    """Steps of 16 rows of 64 to 512 tokens. The first third of them are not timed."""
    lengths = list(batched((random.randrange(64, 512) for _ in range(16 * 45)), 16))
    rows = write(scratch / "rows.jsonl", [{"text": words(size - 1)} for step in lengths for size in step])
    for name in "Qwen3-0.6B", "Qwen3-4B":
        steps = train(tutelage.sft, rows, model := make(scratch / name), batch_size=16, steps=len(lengths))
        ours, peers = f"{steps.rate(15):,.0f} tokens/s in {peak()}", []
        for fused_loss in False, True:
            free()
            peers.append((Steps(gpu_peer.sft(model, lengths, fused_loss), list(map(sum, lengths))).rate(15), peak()))
        theirs = ", or ".join(f"{rate:,.0f} in {size}" for rate, size in peers)
        yield [f"LoRA SFT, {name}", ours, theirs, f"{steps.rate(15) / max(peers)[0]:.2f}x", "2x"]


PARTS = {part.__name__: part for part in (agreement, decoding, full_training, grpo, sft)}  # Liger's patches come last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", type=Path, help="keeps the models, 30 GB of them, for another run")
    arguments, table = parser.parse_args(), [["Work", "Tutelage", "Peer", "Result", "Target"]]
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(arguments.only.__contains__, PARTS):
            random.seed(0)
            for row in PARTS[name](arguments.folder or Path(scratch)):
                print(" | ".join(row), flush=True)
                table.append(row)
    print_table(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", table)


if __name__ == "__main__":
    main()
