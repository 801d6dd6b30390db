"""Direct preference optimization (Rafailov et al., 2023).

An answer's implicit reward is beta log(p / p_reference), and the loss is that of a reward model on those rewards.
"""

from functools import partial

from torch import Tensor

from tutelage.batch import Batch
from tutelage.console import Reporter
from tutelage.distributed.launch import on_ranks
from tutelage.evals.preferences import evaluate_preferences
from tutelage.methods.job import Data, Job, Result
from tutelage.models.transformer import Transformer
from tutelage.options import PreferenceOptions
from tutelage.train.fit import fit
from tutelage.train.plan import Schedule
from tutelage.train.preferences import first_epoch, log_ratios, ranking_loss, with_reference


def dpo_loss(model: Transformer, batch: Batch, beta: float) -> tuple[Tensor, int]:
    return ranking_loss(beta * log_ratios(model, batch), batch)


@on_ranks
def dpo(data: Data, options: PreferenceOptions, reporter: Reporter) -> Result:
    job = Job("dpo", data, options, reporter)
    job.encode(job.original.with_system(options.system))
    rankings, unseen = job.train.by_row(), job.held.by_row()
    student = job.plan(len(rankings))
    schedule = Schedule(len(rankings), len(unseen), job.options)

    def train() -> dict[str, Tensor]:
        model, loss = student.trainable(), partial(dpo_loss, beta=options.beta)
        rows = with_reference(model, rankings, first_epoch(schedule), reporter)
        held = with_reference(model, unseen, [list(range(len(unseen)))], reporter)
        take = partial(schedule.take, rows)
        return fit(model, loss, take, lambda: held, schedule, job.folder, job.options).result()

    return job.run(lambda: student.save(job.folder.path, train()), evaluate_preferences)
