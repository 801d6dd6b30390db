"""Tutelage, timed as trl_peer.py times TRL, and called in the same way."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from common import ANSWER_TOKENS
from public_data import read

import tutelage
from tutelage.backends.kernels import matmul
from tutelage.engine.engine import Request
from tutelage.train.run import Run
from tutelage.train.trainable_model import TrainableModel

RL_STEPS = {"grpo": 11, "ppo": 3}  # GRPO measures its KL in one step of ten, and that should count


def main(stage: str, rows: str, model: str, settings: dict) -> None:
    matmul(*torch.ones(2, 16, 16).bfloat16())  # loads our kernels, which is a part of starting, like an import
    times, trainable, record = [], TrainableModel.trainable, Run.record

    def loaded(*arguments: object, **keywords: object) -> object:
        placement = trainable(*arguments, **keywords)
        times.append(time.perf_counter())
        return placement

    def stepped(*arguments: object, **keywords: object) -> None:
        before = time.perf_counter()
        record(*arguments, **keywords)
        times.append(before if by_step else time.perf_counter())  # the last checkpoint is no part of a step
        if len(times) - 1 == rl_steps:
            raise KeyboardInterrupt

    by_step = settings.pop("by_step", stage in RL_STEPS)  # the time of one, after the first
    rl_steps, rollouts = settings.pop("rl_steps", RL_STEPS.get(stage)), ExitStack()
    if settings.pop("scripted_tools", False):
        import scripted_episodes

        settings |= scripted_episodes.for_tutelage(model, rollouts)
    else:  # with no stop ids, no answer ends early
        rollouts.enter_context(patch("tutelage.rl.play.Request", lambda *fields: Request(*fields[:3])))
    if stage in RL_STEPS:
        usual = {"reward": lambda completion, row: len(completion), "batch_size": len(read(Path(rows))), "steps": 100}
        settings = usual | {"max_tokens": ANSWER_TOKENS, "ppo_epochs": 1, "minibatches": 1, "max_kl": 0} | settings
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(TrainableModel, "trainable", loaded),
        patch.object(Run, "record", stepped),
        rollouts,
        patch("tutelage.methods.mixture.APP_PROMPTS", [None]),  # so that the tokens are the rows' own, as TRL's are
        patch("tutelage.methods.sft.REPLAY", 0),  # likewise
        suppress(KeyboardInterrupt),
    ):
        getattr(tutelage, stage)(rows, model=model or None, out=Path(scratch, "model"), eval_rows=0, **settings)
    seconds = (times[-1] - times[1]) / (len(times) - 2) if by_step else times[-1] - times[0]
    print(json.dumps({"seconds": [seconds]}))


if __name__ == "__main__":
    main(*sys.argv[1:4], json.loads(sys.argv[4]))
