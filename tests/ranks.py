"""What tests run on several ranks. Starting those takes seconds, so each start does many jobs."""

import os
import signal
import threading
from pathlib import Path
from unittest.mock import patch

import torch

import tutelage
from tutelage.batch import Example
from tutelage.console import SILENT
from tutelage.distributed import state, world
from tutelage.distributed.launch import on_ranks
from tutelage.formats.hf_model import load_config
from tutelage.formats.hf_text import load_encoder
from tutelage.formats.hub import locate
from tutelage.methods.defaults import resolve
from tutelage.methods.stages import SFT
from tutelage.options import SftOptions
from tutelage.train.logprobs import negative_log_likelihood
from tutelage.train.memory import plan_memory
from tutelage.train.trainable_model import TrainableModel
from tutelage.train.trainer import Trainer


def _row(length, seed):
    tokens = torch.randint(3, 400, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    return Example([5, 6, 7, 8, 9, *tokens], list(range(5 + length // 3, 5 + length)))


# One long row among short ones, so that replicas differ in their micro-batches; and a step with a single row.
STEPS = [[_row(length, 10 * step + length) for length in lengths] for step, lengths in enumerate(
    [(150, 9, 40, 41, 42, 3), (7,), (30, 31, 90), (5, 60, 61, 62, 63), (20, 21)]
)]  # fmt: skip


def five_steps(model, **settings):
    """The first step's raw gradients, each step's metrics, the last weights, and the bytes that a rank holds."""
    source = locate(model)
    config, encoder = load_config(source), load_encoder(source)
    options = resolve(SFT, SftOptions(out="", precision="fp32", micro_batch=64, **settings), config, 1)
    student = TrainableModel(source, encoder, encoder, options, plan=plan_memory(config, options, 64))
    trainer = Trainer(student.trainable(), negative_log_likelihood, steps=5, lr=1e-3, seed=0)
    with torch.no_grad():  # or LoRA's A would have no gradient
        for name in filter(lambda name: name.endswith(".b"), trainer.weights):
            shape = trainer.placement.as_dtensor(name, trainer.weights[name]).shape
            trainer.restore(f"weights/{name}", 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    trainer.accumulate(STEPS[0])
    outline, tensors = state.gather_state(
        {name: trainer.placement.as_dtensor(name, w.grad) for name, w in trainer.weights.items()}
    )
    gradients = {name: tensor.clone() for name, tensor in zip(outline, tensors, strict=True)}
    metrics = [trainer.update(rows) | {"held": trainer.evaluate(STEPS[3])} for rows in STEPS]
    trainer.best.clear()
    held = [
        *(getattr(w, "_local_tensor", w) for w in trainer.model.parameters()),
        *trainer.optimizer.state["adam_mean"].values(),
    ]
    held += trainer.optimizer.state["adam_square"].values()
    return gradients, metrics, trainer.result(), max(world.all_gather(sum(tensor.nbytes for tensor in held)))


def stage(name, data, stop_at=None, **settings):
    """A whole command. With `stop_at`, the last rank alone gets a Ctrl-C in that step."""
    update = Trainer.update

    def interrupted(trainer, *items):
        if trainer.step + 1 == stop_at and world.rank() == world.size() - 1:
            os.kill(os.getpid(), signal.SIGINT)
        return update(trainer, *items)

    with patch.object(Trainer, "update", interrupted):
        try:
            return getattr(tutelage, name)(data, **settings)
        except KeyboardInterrupt:
            return world.all_gather("stopped")[0]


@on_ranks
def _all(jobs, _options, _reporter):
    return {key: function(*arguments, **settings) for key, (function, arguments, settings) in jobs.items()}


def on(ranks, jobs):
    """The results of {key: (function, arguments, settings)}."""
    return _all(jobs, SftOptions(out=Path(), dp=ranks), SILENT)


def likes_e(completion, row):
    return completion.count("e") / 4


class Locked:
    """An episode's state, which cannot be sent to another rank."""

    def __init__(self, row):
        self.lock, self.letter = threading.Lock(), row["completion"][-1]

    def look(self):
        return self.letter


def likes_its_letter(episode, row):
    return episode.answer.count(episode.state.letter) / 4
