"""The GPU targets, on random weights at real sizes. It needs no network and no data."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import peft
import torch
import transformers
from common import print_table, rounded_int4
from public_data import write

import tutelage
from tutelage.formats.hf_text import save_encoder
from tutelage.formats.hub import Source
from tutelage.text.bpe import train_tokenizer
from tutelage.text.chat import ChatEncoder
from tutelage.train.run import read_metrics

_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SIZES = {  # those of Qwen2.5 and Qwen3
    "0.5B": ("qwen2", 896, 4864, 24, 14, 2),
    "1.5B": ("qwen2", 1536, 8960, 28, 12, 2),
    "4B": ("qwen3", 2560, 9728, 36, 32, 8),
    "toy": ("qwen2", 64, 128, 2, 4, 2),
}
PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312, "L40S": 362, "4090": 165}  # dense bf16
STEPS, WARM_UP, BATCH, NEW_TOKENS = 12, 4, 16, 256
WORDS = ["the", "cat", "sat", "on", "a", "red", "mat", "and", "ran", "home"]  # a token each


def _words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def _make(folder: Path, size: str, device: str) -> Path:
    family, *sizes = SIZES[size]
    settings = {"vocab_size": 512 if size == "toy" else 151_936, "tie_word_embeddings": True, "eos_token_id": 0}
    with torch.device(device):
        config = transformers.AutoConfig.for_model(family, **dict(zip(_KEYS, sizes, strict=True)), **settings)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_encoder(folder, ChatEncoder(train_tokenizer([_words(9999)], 400), None, []), Source("", folder))
    return folder


def _our_rate(stage: Callable, data: Path, out: Path, **settings: object) -> float:
    """Tokens a second, compiled or not, whichever is faster."""
    rates = []
    for compiled in [False, True] if torch.cuda.is_available() else [False]:
        stage(data, out=out, overwrite=True, steps=STEPS, eval_rows=0, compile=compiled, **settings)
        lines = read_metrics(out)
        rates.append(
            sum(line["tokens"] for line in lines[WARM_UP:]) / (lines[-1]["seconds"] - lines[WARM_UP - 1]["seconds"])
        )
    return max(rates)


def _their_rate(folder: Path, lengths: list[int], device: str, micro_batch: int) -> float:
    """The same rows' lengths, sorted within a step so that there is little padding."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(device)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    optimizer, ends = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True), []
    for step in range(STEPS):
        own = sorted(lengths[step * BATCH : (step + 1) * BATCH])
        for start in range(0, BATCH, micro_batch):
            part = torch.tensor(own[start : start + micro_batch], device=device)
            real = torch.arange(int(part.max()), device=device) < part[:, None]
            ids = torch.randint(1, 300, real.shape, device=device)
            with torch.autocast(device, torch.bfloat16):
                loss = model(ids, attention_mask=real, labels=ids.where(real, -100), use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.perf_counter())
    return sum(lengths[WARM_UP * BATCH :]) / (ends[-1] - ends[WARM_UP - 1])


def _decoding(folder: Path, device: str) -> list[str]:
    def rate(write_tokens: Callable[[int], object]) -> float:
        write_tokens(8)
        began = time.perf_counter()
        write_tokens(NEW_TOKENS)
        return NEW_TOKENS / (time.perf_counter() - began)

    def ours(quant: str) -> float:
        weights = rounded_int4(folder, folder.with_name("rounded")) if quant == "int4" else folder
        model = tutelage.load(weights, quant=quant, device=device)
        return rate(lambda count: model.complete(_words(16), count, logit_bias={0: -100}))

    peer, prompt = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(device),
        torch.ones(1, 16).long(),
    )
    theirs = rate(
        lambda count: peer.generate(prompt.to(device), min_new_tokens=count, max_new_tokens=count, do_sample=True).cpu()
    )
    rates = [ours(quant) for quant in ("auto", "int8", "int4")]
    return [
        f"{rates[0]:,.0f} ({rates[1]:,.0f} in INT8, {rates[2]:,.0f} in INT4)",
        f"{theirs:,.0f}",
        f"{rates[0] / theirs:.1f}x",
        "5x",
    ]


def _report(size: str, folder: Path, scratch: Path, device: str, peak: float | None) -> None:
    lengths = [random.randrange(64, 512) for _ in range(STEPS * BATCH)]
    rows = write(scratch / "rows.jsonl", [{"text": _words(length - 1)} for length in lengths])
    ours = _our_rate(tutelage.sft, rows, scratch / "out", model=folder, batch_size=BATCH, device=device)
    theirs = max(_their_rate(folder, lengths, device, size) for size in (8, BATCH))
    table = [
        ["Tokens/s", "Tutelage", "Peer", "Result", "Target"],
        ["LoRA SFT", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x", "2x"],
    ]
    table.append(["Decoding, 1 stream", *_decoding(folder, device)])

    (text := scratch / "text.txt").write_text(_words(STEPS * 32 * 1024 // (32 if size == "toy" else 1)))
    settings = {"full": True, "max_length": 1025, "batch_size": 1 if size == "toy" else 32, "micro_batch": 16_384}
    rate = _our_rate(tutelage.pretrain, text, scratch / "out", model=str(folder), device=device, **settings)
    weights = (folder / "model.safetensors").stat().st_size / 2
    flops = rate * (6 * weights + 6 * 1024 * SIZES[size][1] * SIZES[size][3])  # the second term is causal attention
    table.append(
        [
            "Pretraining",
            f"{rate:,.0f}",
            "",
            f"{flops / 1e12 / peak:.0%}" if peak else f"{flops / 1e12:.3g} TFLOP/s",
            "35%",
        ]
    )
    print_table(size, table)


def _dpo(folder: Path, scratch: Path, device: str) -> None:
    pairs = [{"prompt": _words(200), "chosen": _words(1800), "rejected": _words(1800)} for _ in range(4)]
    if device == "cuda":  # as on a card of that size
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(1, 24e9 / torch.cuda.mem_get_info()[1]))
    settings = {"quant": "int4", "steps": 2, "batch_size": 2, "eval_rows": 0, "memory": 24, "device": device}
    tutelage.dpo(write(scratch / "pairs.jsonl", pairs), model=folder, out=scratch / "dpo", **settings)
    peak = f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB" if device == "cuda" else "not measured on a CPU"
    print(f"\nDPO with QLoRA on {folder.name}, in rows of 2,000 tokens: {peak}. The target is 24 GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", choices=SIZES, default=["0.5B", "1.5B", "4B"], help="4B is for DPO; toy tries all"
    )
    parser.add_argument("--peak-tflops", type=float, help="of the card in bf16, if it is not a known one")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and arguments.sizes != ["toy"]:
        parser.error("torch finds no GPU. --sizes toy tries this script on the CPU.")
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    peak = arguments.peak_tflops or next((value for name, value in PEAK_TFLOPS.items() if name in card), None)
    print(f"On {card}, with torch {torch.__version__}.")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = _make(Path(name, size), size, device)
            if size != "4B":
                _report(size, folder, Path(name), device, peak)
            if size in ("4B", "toy"):
                _dpo(folder, Path(name), device)


if __name__ == "__main__":
    main()
