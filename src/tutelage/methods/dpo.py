"""Direct preference optimization (Rafailov et al., 2023).

An answer's implicit reward is r = beta log(p / p_reference), and the loss is a reward model's on those rewards:
-log sigmoid(r_chosen - r_rejected), their equation 7.
"""

from functools import partial

from torch import Tensor

from tutelage.batch import Batch
from tutelage.console import Reporter
from tutelage.distributed.launch import on_ranks
from tutelage.methods.job import Job, Result, Weights
from tutelage.methods.stages import DPO, Data
from tutelage.models.transformer import Transformer
from tutelage.options import PreferenceOptions
from tutelage.train.preferences import log_ratios, ranking_loss


def dpo_loss(model: Transformer, batch: Batch, beta: float) -> tuple[Tensor, int]:
    return ranking_loss(beta * log_ratios(model, batch), batch)


@on_ranks
def dpo(data: Data, options: PreferenceOptions, reporter: Reporter) -> Result:
    job = Job(DPO, data, options, reporter)
    job.encode(job.original.with_system(options.system))
    rankings, unseen = job.train.by_row(), job.held.by_row()
    job.plan(len(rankings), len(unseen))

    def train() -> Weights:
        model = job.model.trainable()
        rows, held = job.with_reference(model, rankings, unseen)
        return job.fit(model, partial(dpo_loss, beta=options.beta), partial(job.schedule.take, rows), lambda: held)

    return job.run(train)
