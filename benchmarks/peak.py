"""How much of the machine's best fp32 matrix product a whole training step in fp32 reaches."""

import time
from pathlib import Path

import torch
import training
from common import Comparison

from tutelage.backends.kernels import matmul
from tutelage.config import ModelConfig
from tutelage.formats.hf_config import parse_config
from tutelage.formats.hf_model import load_config
from tutelage.formats.hub import locate
from tutelage.formats.presets import preset_config
from tutelage.models.linear import named_linears
from tutelage.models.transformer import Transformer
from tutelage.train.memory import parameter_counts

STEPS, ROWS, LENGTH, VOCABULARY = 4, 4, 512, 1024


def _peak() -> float:
    """GFLOP/s of the best try of MKL, oneDNN and our own kernel, on square matrices of two sizes."""

    def one_dnn(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")

    speeds = []
    for x in [torch.randn(size, size) for size in (768, 2048)] * 8:
        for product in [torch.mm, matmul, *[one_dnn] * torch.backends.mkldnn.is_available()]:
            start = time.perf_counter()
            product(x, x)
            speeds.append(2e-9 * len(x) ** 3 / (time.perf_counter() - start))
    return max(speeds)


def _gflop(config: ModelConfig) -> float:
    """For a token: 6 for each weight of the layers and the head, and causal attention's 6 products."""
    attention = sum(layer.mixer.heads * layer.mixer.head_dim for layer in config.layers) * LENGTH
    return 6e-9 * (parameter_counts(config)[0] + config.vocab_size * config.hidden_size + attention)


def _muon_gflop(config: ModelConfig) -> float:
    """For a step: five rounds of three products on each matrix."""
    shapes = (sorted((matrix.outputs, matrix.inputs)) for _, matrix in named_linears(Transformer(config).layers))
    return 1e-9 * sum(5 * 2 * short**2 * (2 * long + short) for short, long in shapes)


def compare(data: Path, model: str, scratch: Path) -> list[Comparison]:
    """Both train on rows of tiny Shakespeare, all of whose tokens are targets."""
    speeds, peak, text = {}, _peak(), data / "tinyshakespeare/input.txt"
    new = parse_config(preset_config("llama", 8, VOCABULARY, LENGTH))
    for work, name, config, settings, steps in [
        ("Full training in fp32", model, load_config(locate(model)), {"full": True}, STEPS),
        ("Pretraining in fp32", "", new, {"depth": 8, "vocab_size": VOCABULARY}, 8 * STEPS),
    ]:
        settings |= {"precision": "fp32", "steps": steps, "batch_size": ROWS, "max_length": LENGTH, "by_step": True}
        work_of_step = _gflop(config) * ROWS * LENGTH + (0 if name else _muon_gflop(config))
        speed = work_of_step / training.ours("pretrain", text, name, settings).seconds
        speeds[work, name or "llama preset"], peak = speed, max(peak, _peak())
    return [Comparison(*names, "GFLOP/s", "the peak", [speed], [peak]) for names, speed in speeds.items()]
