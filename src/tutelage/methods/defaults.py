"""Decides the options that a user has left out: the device, the length of training and the rate."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from tutelage.backends import choose_device, choose_precision
from tutelage.config import ModelConfig
from tutelage.console import count
from tutelage.distributed import world
from tutelage.errors import UserError
from tutelage.methods.stages import Stage
from tutelage.options import Precision, TrainOptions
from tutelage.train.folder import latest_record

LORA_RANK = 16
PATIENCE = 3


def resolve[Options: TrainOptions](stage: Stage, options: Options, config: ModelConfig, examples: int) -> Options:
    """The options with each default decided."""
    device = choose_device(options.device, to_train=world.size() == 1)
    if options.tp * options.pp > 1:
        _check_model_parallel(stage, options, config)
    epochs = options.epochs or stage.epochs(examples)
    # Adam moves every weight by about the rate, so the effect on a layer's output grows with its width.
    lr = stage.lr / (10 if options.full else 1) * min(1, 1024 / config.hidden_size)
    return replace(
        options,
        device=device,
        precision=choose_precision(world.from_leader(partial(_wanted_precision, options)), device),
        epochs=None,
        steps=options.steps or epochs * math.ceil(examples / options.batch_size),
        lr=options.lr or lr,
        patience=PATIENCE if options.patience is None else options.patience,
        lora_rank=None if options.full else options.lora_rank or LORA_RANK,
    )


def _wanted_precision(options: TrainOptions) -> Precision:
    """A run that began in fp32 resumes in it, though `auto` would now choose another type."""
    earlier = latest_record(Path(options.out).expanduser()).get("options", {}) if options.resume else {}
    return "fp32" if options.precision == "auto" and earlier.get("precision") == "fp32" else options.precision


def _check_model_parallel(stage: Stage, options: TrainOptions, config: ModelConfig) -> None:
    if not stage.model_parallel:
        raise UserError(
            f"--tp and --pp are for sft and pretrain: {stage.name} also runs its models in other ways. Use --zero 3."
        )
    if options.pp > len(config.layers):
        raise UserError(f"--pp {options.pp} is more than the model's {count(len(config.layers), 'layer')}.")
    if config.per_layer_size or config.kv_source_layers:
        raise UserError("--tp and --pp cannot cut layers that share keys or have their own embeddings. Use --zero 3.")
    if options.tp > 1:
        from tutelage.distributed.tensor import check_divisible

        check_divisible(config, options.tp)
