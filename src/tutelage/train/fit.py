"""The loop of the stages that learn from fixed data."""

from collections.abc import Callable, Sequence
from typing import Any

from tutelage.batch import Item, members
from tutelage.distributed.placement import Objective, Placement
from tutelage.options import TrainOptions
from tutelage.train.adam import Adam
from tutelage.train.folder import RunFolder
from tutelage.train.plan import Schedule
from tutelage.train.run import Run, read_metrics
from tutelage.train.trainer import Optimizer, Trainer


def fit(
    model: Placement,
    objective: Objective,
    take: Callable[[int], Sequence[Item]],
    held: Callable[[], Sequence[Item]],
    schedule: Schedule,
    folder: RunFolder,
    options: TrainOptions,
    optimizer: Optimizer = Adam,
    report: Callable[[float], dict[str, Any]] = lambda _: {},
    criterion: Objective | None = None,
    earliest: int = 0,
) -> Trainer:
    """`take(step)` gives a step's items, and `held()` the held-out ones. `report` adds metrics to a held-out loss.

    From step `earliest` on, the one with the lowest held-out `criterion` is kept. By default that is the loss.
    """
    assert options.lr
    trainer = Trainer(model, objective, steps=schedule.steps, lr=options.lr, seed=options.seed, optimizer=optimizer)
    with Run(folder, trainer, options) as run:
        while not run.finished:
            items = take(trainer.step + 1)
            metrics = trainer.update(items)
            if schedule.evaluates(trainer.step) and (unseen := held()):
                metrics["eval_loss"] = loss = trainer.evaluate(unseen, criterion, keeps=trainer.step >= earliest)
                metrics |= {} if loss is None else report(loss)
            run.record(metrics, tokens=sum(len(example.tokens) for item in items for example in members(item)))
    if trainer.best and trainer.best_step < trainer.step:
        folder.reporter.say(f"Keeping step {trainer.best_step} of {trainer.step}, which did best on held-out rows.")
    losses = {line["step"]: line.get("eval_loss") for line in read_metrics(folder.path)}
    folder.update(kept_step=trainer.best_step or trainer.step, best_loss=losses.get(trainer.best_step))
    return trainer
