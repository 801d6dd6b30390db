"""Each preset on tiny Shakespeare, with its last tenth held out."""

import math
from pathlib import Path

import torch
from common import print_table

import tutelage
from tutelage.batch import Example, pack
from tutelage.engine.loading import load_for_serving
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.models.packed import hidden_at_targets
from tutelage.train.run import read_metrics

CHARACTERS = 768_000  # half of what nanoGPT's CPU recipe sees. The tokenizer sees no more either.


@torch.no_grad()
def _expert_loads(folder: Path, text: str) -> str:
    """The least and the most that any expert gets of the held-out tokens, as multiples of an even share."""
    model, tokens = load_for_serving(locate(folder), "none"), load_encoder(locate(folder)).tokenizer.ids(text)
    loads, length = [], model.config.max_seq_len
    for router in model.routers:
        router.register_forward_hook(lambda _, __, routing: loads.extend(routing.sizes))
    hidden_at_targets(model, pack([Example.at_end(tokens[at : at + length]) for at in range(0, len(tokens), length)]))
    return " to ".join(f"{edge(loads) * len(loads) / sum(loads):.2f}" for edge in (min, max)) if loads else ""


def presets(data: Path, scratch: Path) -> None:
    text = (data / "tinyshakespeare/input.txt").read_text()
    (train := scratch / "plays.txt").write_text(text[:CHARACTERS])
    (held := scratch / "last-tenth.txt").write_text(text[int(0.9 * len(text)) :])
    table = [["Preset", "Parameters outside the embeddings", "Nats a character", "Training", "Experts' loads"]]
    for preset, optimizer in [
        *((name, "muon") for name in ("llama", "gpt2", "classic", "deepseek")),
        ("llama", "adamw"),
    ]:
        out = scratch / f"{preset}-{optimizer}"
        result = tutelage.pretrain(
            train, eval_data=held, epochs=1, preset=preset, optimizer=optimizer, out=out, resume=True
        )
        weights = load_for_serving(locate(out), "none").named_parameters()
        size = sum(weight.numel() for name, weight in weights if not name.startswith(("embedding", "learned")))
        nats, seconds = result.verdict.bits_per_byte.model.value * math.log(2), read_metrics(out)[-1]["seconds"]
        table.append(
            [
                f"{preset}, {optimizer}",
                f"{size:,}",
                f"{nats:.3f}",
                f"{seconds:.0f} s",
                _expert_loads(out, held.read_text()),
            ]
        )
    print_table(f"Pretraining on {CHARACTERS:,} characters", table)
