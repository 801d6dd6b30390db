"""`tutelage doctor`: this machine, the checks of each backend against the oracle, and its speeds."""

import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tutelage.backends import BACKENDS, Backend, self_check
from tutelage.backends.self_check import Outcome, version_of
from tutelage.batch import Example, pack
from tutelage.console import Reporter
from tutelage.engine.engine import Engine, Request
from tutelage.engine.prepacked import prepack
from tutelage.engine.sampling import Sampler, SamplingParams
from tutelage.formats.presets import new_model
from tutelage.hardware import DTYPES, compiler_cache, host_memory, redirect_compiler_caches, reuse_freed_memory
from tutelage.models.lora import add_lora
from tutelage.models.quant.rounding import ServingCopy
from tutelage.models.transformer import Transformer
from tutelage.train.logprobs import negative_log_likelihood

# The shape of SmolLM2-135M. Its weights are random, so nothing is downloaded.
CONFIG = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
CONFIG |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
CONFIG |= {"max_position_embeddings": 1024, "tie_word_embeddings": True}
TOKENS, NEW_TOKENS = 256, 32
_SETTINGS = "OMP_", "GOMP_", "KMP_", "NUMBA_THREADING", "NUMBA_NUM", "NUMBA_CPU", self_check.SWITCH


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, str]
    checks: dict[str, Outcome]
    speeds: dict[str, float]  # tokens a second

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.checks.values())

    def __str__(self) -> str:
        verdicts = {name: f"{'ok' if passed else 'FAILED'}; {detail}" for name, (passed, detail) in self.checks.items()}
        sections = {
            "Machine": self.machine,
            "Checks against plain torch on the CPU": verdicts,
            "Tokens a second, with a random model of 135M weights": {k: f"{v:,.1f}" for k, v in self.speeds.items()},
        }
        return "\n\n".join(
            "\n".join([heading, *(f"  {name}: {value}" for name, value in lines.items())])
            for heading, lines in sections.items()
        )


def doctor(reporter: Reporter) -> Diagnosis:
    """The speeds are those of what a run would use: plain torch in the place of any kernels that have failed."""
    redirect_compiler_caches()
    reuse_freed_memory()
    backends = [backend for backend in BACKENDS.values() if backend.is_available()]
    checks: dict[str, Outcome] = {}
    speeds: dict[str, float] = {}
    for backend in backends:
        for part in backend.checked_parts:
            reporter.say(f"Checking {(title := self_check.title(backend.name, part))}.")
            checks[title] = self_check.check(backend.name, part)
    self_check.passes.cache_clear()
    self_check.failed.clear()
    for backend in filter(Backend.is_usable, backends):
        reporter.say(f"Timing {backend.name}.")
        try:
            speeds |= _speeds(backend)
        except Exception as error:  # the report is most needed when something breaks
            checks[f"the timed run on {backend.name}"] = Outcome(False, f"{type(error).__name__}: {error}")
    return Diagnosis(_machine(backends), checks, speeds)


def _machine(backends: list[Backend]) -> dict[str, str]:
    """No path and no host name, since the report is meant to be posted."""
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return {
        "versions": ", ".join(f"{name} {version_of(name)}" for name in ("tutelage", "torch", "numba", "triton")),
        "system": f"Python {platform.python_version()} on {platform.platform()}, {host_memory() / 1e9:.0f} GB",
        **{backend.name: backend.describe() for backend in backends},
        "settings": " ".join(settings),
        "compiled kernels": "cached" if compiler_cache() else "not cached, since no private folder can be written",
    }


def _speeds(backend: Backend) -> dict[str, float]:
    device, precision = backend.name, backend.training_precision()
    model = new_model("llama", CONFIG, seed=0).requires_grad_(False).to(device)
    speeds = _serving_speeds(model, backend)
    add_lora(model, rank=16, seed=0)
    model.to(device).compute_in(DTYPES[precision])
    batch = pack([Example(list(range(TOKENS + 1)), list(range(1, TOKENS + 1)))], device=device)

    def step() -> None:
        negative_log_likelihood(model, batch)[0].backward()
        float(next(weight.grad for weight in model.parameters() if weight.grad is not None).sum())  # waits for a GPU

    return speeds | {f"training LoRA in {precision} on {device}": TOKENS / _seconds(step)}


def _serving_speeds(model: Transformer, backend: Backend) -> dict[str, float]:
    served = ServingCopy(model).model if backend.prefers_int8 else model.twin(lambda w: torch.nn.Parameter(w, False))
    served.compute_in(DTYPES[backend.serving_precision()])
    if not backend.prefers_int8:
        prepack(served)
    engine, first_tokens = Engine(served, 2**27, speculate=False), iter(range(TOKENS))

    def answer(prompt: int, new: int) -> None:
        tokens = [next(first_tokens), *range(1, prompt)]  # no cached prefix
        engine.complete([Request(tokens, Sampler(SamplingParams(temperature=0)), new)])

    where = f"in {'int8' if backend.prefers_int8 else backend.serving_precision()} on {backend.name}"
    return {
        f"prefill {where}": TOKENS / _seconds(partial(answer, TOKENS, 1)),
        f"decoding one stream {where}": NEW_TOKENS / _seconds(partial(answer, 1, NEW_TOKENS)),
    }


def _seconds(work: Callable[[], None]) -> float:
    """The faster of two runs. The first also loads kernels and touches memory."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
