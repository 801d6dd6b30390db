"""A supervised job's time and memory: its own plan, and a short measurement of this machine's speed."""

import statistics
import tempfile
import time
from pathlib import Path

import torch

from tutelage.backends import BACKENDS
from tutelage.batch import common_length
from tutelage.console import SILENT
from tutelage.data.split import sample
from tutelage.data.task_kind import task_kind
from tutelage.hardware import DTYPES
from tutelage.methods.job import Job, read_rows
from tutelage.methods.sft import task_defaults
from tutelage.methods.stages import SFT
from tutelage.options import SftOptions
from tutelage.server.exchange import Json
from tutelage.train.memory import parameter_counts

MAX_ROWS = 20_000  # that are tokenized. More would get one epoch too, so the steps grow in proportion.
MEASURE_SECONDS = 0.25
MATMUL_SHARE = 0.55  # of a step's time, for SmolLM2-135M on a CPU. The rest is attention, LoRA and held-out rows.


def estimate(data: Path, given: Json) -> Json:
    """`given` are the command's options. No weights are downloaded or loaded."""
    with tempfile.TemporaryDirectory() as out:  # planning writes nothing there
        options = SftOptions(out=out, **given)
        rows = read_rows(SFT.kinds, [data], options, SILENT)
        job = Job(SFT, rows._replace(train=sample(rows.train, MAX_ROWS, 0)), options, SILENT)
        job.encode(job.original.for_training(job.chats, options.system))
        defaults = task_defaults(job, task_kind(job.train.distinct_rows()))
        job.plan(len(job.train.groups()), len(job.held.examples), **defaults)
    assert job.model.plan
    steps = options.steps or round(job.schedule.steps * len(rows.train) / len(job.train_rows))
    return {
        "parameters": sum(parameter_counts(job.config)[:2]),
        "steps": steps,
        "seconds": steps * _step_flops(job) / (MATMUL_SHARE * _matmul_speed(job.options)),
        "memory_bytes": round(job.model.plan.bytes),
        "memory_limit_bytes": round(job.model.plan.limit),
    }


def _step_flops(job: Job[SftOptions]) -> float:
    """A frozen weight takes 2 operations for each token forward, and 2 backward. The head sees only the targets."""
    config, examples = job.config, job.train.examples
    rows = job.options.batch_size * (1 + (job.options.replay or 0)) * len(examples) / len(job.train.groups())
    sequences = [example.tokens for example in examples]
    shared = common_length(min(sequences), max(sequences))  # computed once in a step
    tokens = shared + rows * (statistics.fmean(map(len, sequences)) - shared)
    targets = rows * statistics.fmean(len(example.targets) for example in examples)
    return 4 * (tokens * parameter_counts(config)[0] + targets * config.vocab_size * config.hidden_size)


def _matmul_speed(options: SftOptions) -> float:
    """Operations a second, in the fastest of many tries, so that other work on the machine does not count."""
    tokens, inputs, outputs = 128, 512, 1024  # small enough to fit between two interruptions by the scheduler
    x, weight = (
        torch.ones(shape, dtype=DTYPES[options.precision], device=options.device)
        for shape in [(tokens, inputs), (outputs, inputs)]
    )
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < MEASURE_SECONDS:  # the first try may compile a kernel
        began = time.perf_counter()
        BACKENDS[options.device].matmul(x, weight.T)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - began)
    return 2 * tokens * inputs * outputs / min(times)
