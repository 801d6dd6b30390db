"""What quantizing costs: the mean KL divergence from the fp32 model, as `llama-perplexity --kl-divergence` takes it."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import TUTELAGE, print_table, rounded_int4, run
from llama_cpp_peer import Llama, quantize
from transformers import AutoModelForCausalLM, AutoTokenizer

import tutelage
from tutelage.engine.engine import Engine

CHUNKS, LENGTH = 16, 512
FIRST = LENGTH // 2  # only the second half of a chunk is scored


def _on_cpu(model: str | Path, quant: str = "auto") -> Engine:
    return tutelage.load(model, quant=quant, device="cpu").engine


def _engine_logits(engine: Engine, tokens: list[int]) -> np.ndarray:
    return np.stack([logits.copy() for logits in engine.logits(tokens)][FIRST:])


def _calibrated(model: str, out: Path) -> float:
    """`tutelage quantize` with no data, so on the model's own text. Returns its seconds."""
    began = time.perf_counter()
    print(run([*TUTELAGE, "quantize", model, "--quant", "int4", "--out", out, "--overwrite"]).output)
    return time.perf_counter() - began


@torch.inference_mode()
def compare(model: str, text: Path, fp32_gguf: Path) -> None:
    seconds = _calibrated(model, small := fp32_gguf.with_name("calibrated"))
    ids = AutoTokenizer.from_pretrained(model).encode(text.read_text("utf-8")[:100_000], verbose=False)
    chunks = [ids[start : start + LENGTH] for start in range(0, CHUNKS * LENGTH, LENGTH)]
    exact = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    truths = [exact(torch.tensor([chunk])).logits[0, FIRST:].log_softmax(-1) for chunk in chunks]

    def row(name: str, logits: Callable[[list[int]], np.ndarray]) -> list[str]:
        divergences, agreements = [], []
        for chunk, truth in zip(chunks, truths, strict=True):
            predicted = torch.from_numpy(logits(chunk)).log_softmax(-1)
            divergences.append((truth.exp() * (truth - predicted)).sum(-1).mean().item())
            agreements.append((truth.argmax(-1) == predicted.argmax(-1)).float().mean().item())
        return [name, f"{np.mean(divergences):.4f}", f"{np.mean(agreements):.1%}"]

    table = [["", "KL from fp32", "Same top token"]]
    rounded = rounded_int4(model, fp32_gguf.with_name("rounded"))
    for name, weights, kind in ("INT8", model, "Q8_0"), ("INT4, rounded", rounded, "Q4_0"):
        table.append(row(f"Tutelage {name}", partial(_engine_logits, _on_cpu(weights))))
        peer = Llama(quantize(fp32_gguf, kind), 1, flash_attention=False)
        table.append(row(f"llama.cpp {kind}", partial(peer.logits, first=FIRST, vocab_size=exact.config.vocab_size)))
    table.append(row("INT4, as `--quant int4` serves it", partial(_engine_logits, _on_cpu(model, quant="int4"))))
    table.append(row(f"INT4 from `tutelage quantize`, in {seconds:.0f} s", partial(_engine_logits, _on_cpu(small))))
    path = tutelage.export(small, gguf=small.with_suffix(".gguf"), overwrite=True)
    logits = partial(Llama(path, 1, flash_attention=False).logits, first=FIRST, vocab_size=exact.config.vocab_size)
    table.append(row(f"Its GGUF of {path.stat().st_size / 1e6:.2f} MB, in llama.cpp", logits))
    print_table(f"Quantization of {model}", table)
