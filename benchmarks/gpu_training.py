"""Runs a training stage on a GPU, and measures its steps and its memory."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tutelage.train.run import Run


@dataclass
class Steps:
    ends: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def rate(self, warm_up: int) -> float:
        """Tokens a second."""
        return sum(self.tokens[warm_up:]) / (self.ends[-1] - self.ends[warm_up - 1])


def free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak() -> str:
    """The most that torch has held since `free`."""
    return f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB"


def train(stage: Callable[..., Any], data: Path, model: Path, **settings: Any) -> Steps:
    """Run a stage as users do, as far as the end of its last step. Saving would only time the disk."""
    steps, record = Steps(), Run.record

    def timed(run: Run, metrics: dict[str, Any], tokens: int, *rest: Any) -> None:
        torch.cuda.synchronize()
        steps.ends.append(time.perf_counter())
        steps.tokens.append(tokens)
        steps.losses.append(metrics["loss"])
        if run.finished:
            raise KeyboardInterrupt
        record(run, metrics, tokens, *rest)

    free()
    with patch.object(Run, "record", timed), suppress(KeyboardInterrupt):
        stage(data, model=str(model), out=data.with_name("out"), overwrite=True, eval_rows=0, **settings)
    return steps
