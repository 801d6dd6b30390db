"""The bookkeeping of a training loop: progress, metrics, checkpoints, and a last save on Ctrl-C."""

import importlib.util
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, Self

from torch import Tensor

from tutelage.distributed import world
from tutelage.errors import UserError
from tutelage.formats.files import add_to_log, read_log, write_log
from tutelage.formats.private import STEP_SAMPLES, split_metrics
from tutelage.options import TrainOptions
from tutelage.train.folder import EVENTS_SUFFIX, RunFolder
from tutelage.train.trainer import Trainer

METRICS = "metrics.jsonl"
SAVE_SECONDS = 300  # between checkpoints, without --save-every


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_log(folder / METRICS)


def check_tensorboard(options: TrainOptions) -> None:
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard needs a package that is missing: pip install tensorboard")


class Stateful(Protocol):
    def state(self) -> dict[str, Tensor]: ...

    def restore(self, key: str, whole: Tensor) -> None: ...


class Run:
    """Entering restores the trainer from the folder's last checkpoint. Call `record` after each step.

    `whole` is the state to checkpoint, if it is more than the trainer's, as with PPO's critic.
    """

    def __init__(
        self, folder: RunFolder, trainer: Trainer, options: TrainOptions, whole: Stateful | None = None
    ) -> None:
        self._folder, self._trainer, self._options = folder, trainer, options
        self._whole = whole or trainer

    def __enter__(self) -> Self:
        trainer, path = self._trainer, self._folder.path
        self._restore()
        if trainer.step:
            self._folder.reporter.say(f"Resuming after step {trainer.step}.")
        history = read_metrics(path)[: trainer.step] if world.is_main_process() else []  # later steps are taken again
        if world.is_main_process():
            self._folder.checkpoints.prune(self._options.keep)  # a kill may have come before `save` did so
            write_log(path / METRICS, history)
            samples = self._folder.private / STEP_SAMPLES
            write_log(samples, [line for line in read_log(samples) if line["step"] <= trainer.step])
        self.stopped: str | None = world.all_gather(history[-1].get("stopped") if history else None)[0]
        self._saved_at = time.perf_counter()
        self._began = self._saved_at - (history[-1]["seconds"] if history else 0)
        self._tokens = sum(line["tokens"] for line in history)
        self._average: float | None = None
        with ExitStack() as stack:
            self._show = stack.enter_context(self._folder.reporter.progress("Training", trainer.steps, trainer.step))
            self._signals = stack.enter_context(_deferred_signals())
            self._board = None
            if self._options.tensorboard and world.is_main_process():
                from torch.utils.tensorboard import SummaryWriter

                board = SummaryWriter(path / "tensorboard", purge_step=trainer.step + 1, filename_suffix=EVENTS_SUFFIX)
                self._board = stack.enter_context(board)
            self._stack = stack.pop_all()
        return self

    def _restore(self) -> None:
        found = set()
        for key, tensor in self._folder.checkpoints.latest():
            self._whole.restore(key, tensor)
            found.add(key)
        if not found:
            return
        # Each pipeline stage knows only its own weights. Older checkpoints lack some counters, which have defaults.
        needed = {key for keys in world.all_gather(list(self._whole.state())) for key in keys if "counters/" not in key}
        if any(key.startswith("best/") for key in found):
            needed |= {key.replace("weights/", "best/", 1) for key in needed if key.startswith("weights/")}
        if missing := needed - found:
            raise UserError(
                f"Cannot resume: the checkpoint lacks {min(missing)}. "
                "Resume with the version of Tutelage that wrote it, or start again with --overwrite."
            )

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def finished(self) -> bool:
        """Whether the steps are used up, the held-out loss has stopped improving, or a guard has tripped."""
        trainer, patience = self._trainer, self._options.patience or math.inf
        return trainer.step >= trainer.steps or trainer.evaluations_since_best >= patience or bool(self.stopped)

    def record(self, metrics: dict[str, Any], tokens: int, stopped: str | None = None) -> None:
        """Log a step. `tokens` counts its rows in full, including prefixes that were computed once.

        `stopped` is a guard's reason to end the run. It is logged with the step, so that a resumed run ends there too.
        """
        step, now = self._trainer.step, time.perf_counter()
        self._tokens, self.stopped = self._tokens + tokens, stopped
        if world.is_main_process():
            line, texts = split_metrics({"step": step, **metrics, "tokens": tokens, "seconds": now - self._began})
            if texts:
                add_to_log(self._folder.private / STEP_SAMPLES, texts)
            add_to_log(self._folder.path / METRICS, line | ({"stopped": stopped} if stopped else {}))
        for name, value in metrics.items():
            if self._board and isinstance(value, int | float):
                self._board.add_scalar(name, value, step)
        if metrics["loss"] is None:
            self._folder.reporter.say(f"Step {step} was not finite, and was not applied.")
        else:
            name = "reward" if "reward" in metrics else "loss"
            self._average = metrics[name] if self._average is None else 0.8 * self._average + 0.2 * metrics[name]
            self._show(step, f"{name} {self._average:.3f}  {self._tokens / (now - self._began):,.0f} tokens/s")

        every = self._options.save_every
        due = step % every == 0 if every else now - self._saved_at > SAVE_SECONDS
        due, stop = map(any, zip(*world.all_gather((due, bool(self._signals))), strict=True))
        if self.finished or due or stop:
            self.save()
            if stop:
                self._folder.reporter.say(
                    f"Stopped, and saved step {step}. Run the same command with --resume to go on."
                )
                raise KeyboardInterrupt

    def save(self) -> None:
        self._folder.checkpoints.save(self._trainer.step, self._whole.state(), self._options.keep)
        self._saved_at = time.perf_counter()


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects a Ctrl-C or a SIGTERM for the caller to act on. A second one interrupts at once."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
