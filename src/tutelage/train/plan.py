"""Turns options into decisions: which rows to train on, for how long and how fast, and in what order."""

import math
import random
from collections.abc import Sequence
from functools import lru_cache

from tutelage.console import SILENT, Reporter, count
from tutelage.data.rows import Row
from tutelage.data.split import hold_out, sample, without_prompts_of
from tutelage.errors import UserError
from tutelage.options import TrainOptions

MAX_HELD_OUT = 200


def choose_rows(
    rows: list[Row], eval_rows: list[Row] | None, options: TrainOptions, reporter: Reporter = SILENT
) -> tuple[list[Row], list[Row]]:
    """Rows to train on and rows to hold out, with no prompt in both."""
    if eval_rows is None:
        default = min(MAX_HELD_OUT, max(2, len(rows) // 10)) if len(rows) >= 10 else 0
        held = hold_out(rows, default if options.eval_rows is None else options.eval_rows, options.seed)
        if not held and options.eval_rows != 0:
            reporter.say(
                "There are too few different prompts to hold any out, so there will be no verdict. Add --eval-data."
            )
    else:
        held = sample(eval_rows, options.eval_rows, options.seed)
    rest = without_prompts_of(held, rows)
    if not rest:
        raise UserError("Every training row has a prompt of --eval-data. Give rows that the model will not train on.")
    if eval_rows is not None and len(rest) < len(rows):
        reporter.say(f"Left out: {count(len(rows) - len(rest), 'training row')} whose prompt is in --eval-data.")
    train = sample(rest, options.max_rows, options.seed)
    if len(train) < len(rest):
        reporter.say(f"--max-rows: a random {len(train):,} of {count(len(rest), 'row')}.")
    return train, held


class Schedule:
    """Which examples each step takes, as a function of the step alone, so that a resumed run needs no saved order."""

    def __init__(self, examples: int, held_out: int, options: TrainOptions) -> None:
        assert options.steps
        self.steps, self._examples, self._size, self._seed = options.steps, examples, options.batch_size, options.seed
        self.steps_in_epoch = math.ceil(examples / self._size)
        # Ten evaluations, or fewer where they would take over a tenth of the time.
        self._evaluate_every = max(math.ceil(self.steps / 10), math.ceil(4 * held_out / self._size))

    def epoch(self, step: int) -> int:
        return (step - 1) // self.steps_in_epoch

    def places(self, step: int) -> range:
        """A step's places in its epoch's order."""
        start = (step - 1) % self.steps_in_epoch * self._size
        return range(start, min(start + self._size, self._examples))

    def indices(self, step: int) -> list[int]:
        return [_shuffled(self._examples, f"{self._seed} {self.epoch(step)}")[place] for place in self.places(step)]

    def full_batch[T](self, items: Sequence[T], step: int) -> list[T]:
        """A batch that runs on into the next epoch. RL takes statistics over a step, which a short one would spoil."""
        places = (divmod(place, self._examples) for place in range((step - 1) * self._size, step * self._size))
        return [items[_shuffled(self._examples, f"{self._seed} {epoch}")[index]] for epoch, index in places]

    def take[T](self, items: Sequence[T], step: int) -> list[T]:
        return [items[index] for index in self.indices(step)]

    def evaluates(self, step: int) -> bool:
        return step % self._evaluate_every == 0 or step == self.steps


def describe(options: TrainOptions, schedule: Schedule, full: str = "Full fine-tuning") -> str:
    """What was decided, for the user. `full` is what to call training all the weights."""
    method = full if options.full else f"LoRA of rank {options.lora_rank}"
    shared = [
        f"--{name} {value}"
        for name in ("dp", "zero", "tp", "pp")
        if (value := getattr(options, name) or 0) > (name != "zero")
    ]
    ranks = f" with {' '.join(shared)}" if shared else ""
    base = options.model if options.quant == "none" else f"{options.model} in {options.quant}"
    return (
        f"{method} on {base}, {options.precision} on {options.device}{ranks}: {count(schedule.steps, 'step')} of "
        f"{options.batch_size} rows ({schedule.steps / schedule.steps_in_epoch:.3g} epochs), rate {options.lr:.2g}."
    )


@lru_cache(maxsize=1)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)
