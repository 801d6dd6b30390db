"""Compares one part of a backend with the oracle, on a small random model. `backends/self_check.py` runs this module.

The oracle is the same model on the CPU, in fp32, with every operation taken from `ops`.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from tutelage import ops
from tutelage.backends import BACKENDS, Backend
from tutelage.backends.cpu.softmax import blockwise_softmax
from tutelage.backends.self_check import Outcome, Part
from tutelage.batch import Example, pack
from tutelage.engine.engine import Engine, Request
from tutelage.engine.prepacked import prepack
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.formats.hf_config import parse_config
from tutelage.hardware import DTYPES, redirect_compiler_caches
from tutelage.models.linear import swap
from tutelage.models.lora import add_lora
from tutelage.models.packed import hidden_states
from tutelage.models.quant.rounding import quantize_linear, quantize_vocabulary
from tutelage.models.transformer import Transformer
from tutelage.train.adam import Adam
from tutelage.train.logprobs import target_logprobs

CONFIG = {"model_type": "mistral", "vocab_size": 320, "hidden_size": 128, "intermediate_size": 224}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"max_position_embeddings": 128, "sliding_window": 48}
# Rounding stays several times under these limits, and a wrong kernel is off by about 1.
RELATIVE_LIMIT = {4: 1e-3, 2: 0.15}  # by the bytes of a number
LOGPROB_LIMIT = 0.3  # with activations in 8 or 16 bits


class Difference(NamedTuple):
    of: str
    size: float
    limit: float


class _Oracle(Backend):
    name = "cpu"
    linear = staticmethod(ops.linear)
    norm = staticmethod(ops.norm)
    rope = staticmethod(ops.rope)
    activate = staticmethod(ops.activate)


def compare(device: str, part: Part) -> Outcome:
    """The outcome names the difference that is nearest to its limit, or furthest over it."""
    backend = BACKENDS[device]
    trained_in, served_in = {"fp32", backend.training_precision()}, DTYPES[backend.serving_precision()]
    found: list[Difference] = []
    with _using(type("Plain", (Backend,), {"name": device})() if part == "plain" else backend, device):
        if part != "decoding":
            for precision in sorted(trained_in):
                found += _training(device, precision)
        if part == "plain":
            found += _decoding(device, served_in, None)
        elif part == "decoding":
            for bits in 8, 4, None:
                found += _decoding(device, served_in, bits)
        if backend.uses_host_memory:
            found.append(_softmax())
    worst = max(found, key=lambda each: math.inf if math.isnan(each.size) else each.size / each.limit)
    detail = f"the largest difference is {worst.size:.2g}, in {worst.of}, and the limit is {worst.limit:g}"
    return Outcome(worst.size <= worst.limit, detail)


@contextmanager
def _using(backend: Backend, device: str) -> Iterator[None]:
    usual, BACKENDS[device] = BACKENDS[device], backend
    try:
        yield
    finally:
        BACKENDS[device] = usual


@torch.no_grad()
def _model(*, lora: bool = False) -> Transformer:
    """Activations have a size of about 1, so that attention is far from uniform and every operation matters."""
    model, generator = Transformer(parse_config(CONFIG)), torch.Generator().manual_seed(0)
    if lora:
        add_lora(model, rank=16, seed=0)
    for weight in model.parameters():
        mean, spread = (0, 0.7 * weight.shape[1] ** -0.5) if weight.ndim > 1 else (1.3, 0.2)
        weight.normal_(mean, spread, generator=generator)
    return model.requires_grad_(lora)


def _rows() -> list[list[int]]:
    """Two share a prefix, and one is longer than the window."""
    tokens = np.random.default_rng(0).integers(256, size=120).tolist()
    return [tokens[:70], tokens[:21] + tokens[70:90], tokens[90:101]]


def _training(device: str, precision: str) -> Iterator[Difference]:
    def step(device: str, dtype: torch.dtype) -> dict[str, Tensor]:
        model = _model(lora=True).to(device)
        model.compute_in(dtype)
        batch = pack([Example(row, list(range(5, len(row)))) for row in _rows()], device=device)
        logprobs, weights = target_logprobs(model, batch), dict[str, Tensor](model.named_parameters())
        logprobs.sum().backward()
        results = {f"the gradient of {name}": cast(Tensor, weight.grad).clone() for name, weight in weights.items()}
        before = torch.nn.utils.parameters_to_vector(weights.values()).detach()
        for weight in weights.values():
            weight.grad = weight.detach().clone()  # Adam would magnify the rounding of gradients near zero
        Adam(weights).step(0.01)
        results["Adam's update"] = torch.nn.utils.parameters_to_vector(weights.values()) - before
        results["the log-probabilities"] = logprobs
        return {name: value.detach().float().cpu() for name, value in results.items()}

    found = step(device, dtype := DTYPES[precision])
    with _using(_Oracle(), "cpu"):
        expected = step("cpu", torch.float32)
    for name, value in expected.items():
        size = float((found[name] - value).norm() / value.norm())
        yield Difference(f"{name} in {precision}", size, RELATIVE_LIMIT[dtype.itemsize])


def _decoding(device: str, dtype: torch.dtype, bits: int | None) -> Iterator[Difference]:
    """Several requests run together. Each prompt is scored and continued, in steps that are shorter than it is."""

    def served() -> Transformer:
        model = _model()
        if bits:
            swap(model.layers, lambda linear: quantize_linear(linear, bits))
        return quantize_vocabulary(model) if bits else model

    (model := served().to(device)).compute_in(dtype)
    if not bits:
        prepack(model)
    engine, greedy = Engine(model, 2**22, slots=4, step_tokens=48), SamplingParams(temperature=0)
    requests = [Request(row, Sampler(greedy), 6, top_logprobs=1, score_from=1) for row in _rows()]
    requests.append(Request(_rows()[0][::-2], Sampler(greedy), 6))  # a GPU draws this one's tokens itself
    answers, weights = engine.complete(requests), f"INT{bits}" if bits else "exact"
    with _using(_Oracle(), "cpu"):
        oracle = served()
        for request, outputs in zip(requests, answers, strict=True):
            if request.failure:
                raise request.failure
            tokens = request.prompt[: request.score_from] + [output.token for output in outputs]
            batch = pack([Example(tokens, list(range(len(tokens) - len(outputs), len(tokens))))])
            logprobs = oracle.logits(hidden_states(oracle, batch)[batch.sources]).log_softmax(1)
            chosen = logprobs.gather(1, batch.targets[:, None]).squeeze(1)
            claimed = torch.tensor([output.logprob for output in outputs]) if request.score_from else logprobs.amax(1)
            size = float((chosen - claimed).abs().max())
            yield Difference(f"the log-probabilities with {weights} weights", size, LOGPROB_LIMIT)


def _softmax() -> Difference:
    logits = torch.randn(1001, generator=torch.Generator().manual_seed(0)) * 3
    total = blockwise_softmax(logits.numpy(), peak := float(logits.max()))[0].sum()
    return Difference("the sampler's softmax", abs(total / float((logits - peak).exp().sum()) - 1), RELATIVE_LIMIT[4])


if __name__ == "__main__":
    redirect_compiler_caches()
    torch.set_num_threads(max(2, torch.get_num_threads()))  # the thread pool is checked too
    outcome = compare(sys.argv[1], cast(Part, sys.argv[2]))
    print(outcome.detail)
    sys.exit(not outcome.passed)
