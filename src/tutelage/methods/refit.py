"""Trains on the held-out rows too, once they have chosen the best step. In a small set, every row counts.

The refit is short and starts from the last checkpoint's best weights, so a resumed run simply takes it again.
"""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tutelage.batch import Example
from tutelage.distributed.placement import Objective, Placement
from tutelage.formats.files import remove
from tutelage.formats.record import RECORD
from tutelage.methods.job import Job, Weights
from tutelage.options import SftOptions
from tutelage.train.plan import Schedule
from tutelage.train.trainer import Trainer

LR_SHARE = 0.1  # of the run's peak rate. At 0.3, the model lost much of what the new rows gained.


def refit(
    job: Job[SftOptions], model: Placement, objective: Objective, take: Callable[[int], Sequence[Example]]
) -> Weights:
    """--refit epochs of the held-out rows. Each step is half a batch of them, beside one more step of `take`."""
    options, groups = job.options, job.held.groups()
    assert options.lr
    assert options.refit
    size = math.ceil(options.batch_size / 2)
    steps = options.refit * math.ceil(len(groups) / size)
    schedule = Schedule(len(groups), 0, replace(options, steps=steps, batch_size=size))
    trainer = Trainer(model, objective, steps=steps, lr=LR_SHARE * options.lr, seed=options.seed)
    with job.reporter.progress("Training on the held-out rows too", steps) as show:
        for step in range(1, steps + 1):
            held = [job.held.examples[i] for group in schedule.take(groups, step) for i in group]
            trainer.update([*held, *take(job.schedule.steps + step)])
            show(step, "")
    return trainer.result()


@contextmanager
def saved_aside(job: Job[SftOptions], weights: Weights) -> Iterator[Path]:
    """A temporary model folder with the run's name and record, to evaluate the weights from before the refit."""
    scratch = job.folder.private / "before-refit"
    remove(scratch)  # left by a run that was killed
    try:
        job.model.save(folder := scratch / job.folder.out.resolve().name, weights)
        shutil.copy(job.folder.path / RECORD, folder)
        yield folder
    finally:
        remove(scratch)
