"""How much memory a run needs, and how to split its work so that it fits."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from tutelage.backends import BACKENDS
from tutelage.config import (
    GatedDeltaNetConfig,
    LayerConfig,
    Mamba2Config,
    MLAConfig,
    MLPConfig,
    ModelConfig,
    RecurrentConfig,
)
from tutelage.distributed import world
from tutelage.errors import UserError
from tutelage.hardware import DTYPES
from tutelage.models.linear import named_linears
from tutelage.models.transformer import Transformer
from tutelage.options import DistillOptions, PretrainOptions, RlOptions, TrainOptions
from tutelage.train.divergence import MIN_ROWS
from tutelage.train.logprobs import CHUNK_LOGITS

FEWEST_TOKENS = 128  # below this micro-batch, activation checkpointing is the cheaper way to save memory
PREFIXES = 3  # a micro-batch is at least this many times as long as the prefix that its rows share
SLACK = 1.3  # what the allocator holds, for each byte of activations
_QUANTIZED_BYTES = {"int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int  # in a micro-batch, unless one row needs more
    saver: str
    bytes: float
    limit: float

    def __str__(self) -> str:
        saver = {"none": "", "compress": ", with activations in 8 bits", "checkpoint": ", with gradient checkpointing"}
        return (
            f"Memory: about {self.bytes / 1e9:.1f} of {self.limit / 1e9:.1f} GB, "
            f"in micro-batches of {self.tokens:,} tokens{saver[self.saver]}."
        )


def plan_memory(
    config: ModelConfig, options: TrainOptions, longest: int, others: float = 0, prefix: int = 0
) -> MemoryPlan:
    """The fastest plan that fits. `longest` is the largest item's tokens, and `others` is other models' bytes.

    `prefix` is the tokens that rows usually share, such as their tools. Each micro-batch computes those again.
    """
    backend = BACKENDS[options.device]
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if backend.uses_host_memory else 1
    limit = min(world.all_gather(1e9 * options.memory if options.memory else backend.memory() / neighbours))

    def best(options: TrainOptions, longest: int) -> MemoryPlan:
        plans = [
            MemoryPlan(*candidate, others + estimate(config, options, max(candidate[0], longest), candidate[1]), limit)
            for candidate in _candidates(config, options, prefix)
        ]
        return next((plan for plan in plans if plan.bytes <= limit), min(plans, key=lambda plan: plan.bytes))

    if (plan := best(options, longest)).bytes <= limit:
        return plan
    remedies = (remedy for remedy, *changed in _remedies(options, longest) if best(*changed).bytes <= limit)  # type: ignore[arg-type]
    bound = "--memory allows" if options.memory else "the device has"
    raise UserError(
        f"This run needs about {plan.bytes / 1e9:.1f} GB, and {bound} "
        f"{limit / 1e9:.1f}. It would fit with {next(remedies, 'a smaller model')}."
    )


def _candidates(config: ModelConfig, options: TrainOptions, prefix: int) -> Iterator[tuple[int, str]]:
    for saver in ["none", "checkpoint"] if options.saver == "auto" else [options.saver]:
        # Each micro-batch adds to the gradient of every trained weight, so fewer are faster when all are trained.
        usual = BACKENDS[options.device].usual_micro_batch(config) * (1 + options.full)
        tokens = options.micro_batch or max(usual, PREFIXES * prefix)
        yield tokens, saver
        while not options.micro_batch and (tokens := tokens // 2) >= FEWEST_TOKENS:
            yield tokens, saver


def _remedies(options: TrainOptions, longest: int) -> Iterator[tuple[str, TrainOptions, int]]:
    """Flags that save memory, the mildest first. Each includes those before it."""
    flags = []
    if options.saver not in ("auto", "checkpoint") or options.micro_batch:
        options, flags = replace(options, saver="auto", micro_batch=None), ["no --saver or --micro-batch"]
        yield flags[0], options, longest
    if (options.dp or 1) > 1 and options.zero < 3 and options.quant == "none" and options.pp == 1:
        yield " and ".join([*flags, "--zero 3"]), replace(options, zero=3), longest
    if isinstance(options, PretrainOptions) and not options.model:  # a new model has nothing to freeze
        return
    if options.full:
        adamw: dict[str, Any] = {"optimizer": "adamw"} if isinstance(options, PretrainOptions) else {}
        options, flags = replace(options, full=False, lora_rank=16, **adamw), [*flags, "LoRA in place of --full"]
        yield " and ".join(flags), options, longest
    if options.zero == 3 or options.tp > 1:  # these cannot take quantized weights
        return
    for quant in {"none": ["int8", "int4"], "int8": ["int4"], "int4": []}[options.quant]:
        options = replace(options, quant=quant)  # type: ignore[arg-type]
        yield " and ".join([*flags, f"--quant {quant}"]), options, longest
    length = options.max_length or longest
    for shorter in (size for size in (4096, 2048, 1024, 512, 256) if size < min(length, longest)):
        remedy = " and ".join([*flags, "--quant int4", f"--max-length {shorter}"])
        yield remedy, options, longest * shorter // min(length, longest)


def estimate(config: ModelConfig, options: TrainOptions, tokens: int, saver: str) -> float:
    """Bytes on the device at the peak of a step."""
    backend, size = BACKENDS[options.device], DTYPES[options.precision].itemsize
    (matrices, rest, lora_weights), model_parallel = parameter_counts(config), options.tp * options.pp
    state, gradients, own = (1 / (options.dp or 1) if options.zero >= stage else 1 for stage in (1, 2, 3))
    # A trained weight has a gradient and two moments, and on a CPU the best step's copy too.
    per_weight = 4 * (own + gradients + state * (2 + (backend.uses_host_memory and options.eval_rows != 0)))
    per_weight += (4, 4, 4, 1.5)[options.zero] * ((options.dp or 1) > 1)  # DDP's buckets, or what FSDP gathers
    if options.full:  # in 16 bits, autograd also saves each matrix's cast
        casts = size * (size < 4) * (rest + matrices / model_parallel * (saver != "checkpoint"))
        weights = (matrices / model_parallel + rest) * per_weight + 4 * rest + casts
    else:
        frozen = matrices * _QUANTIZED_BYTES.get(options.quant, size) * own
        weights = (frozen + lora_weights * (options.lora_rank or 0) * per_weight) / model_parallel + rest * size
    layers = [_activation_bytes(layer, config.hidden_size, size, options) for layer in config.layers]
    kept = {
        "none": sum(sum(pair) for pair in layers),
        "compress": sum(1.07 * (narrow / size + wide / 4) for narrow, wide in layers),
        "checkpoint": 4 * config.hidden_size * len(layers),
    }[saver]
    logits = 3 * size * CHUNK_LOGITS * backend.chunk_factor
    if isinstance(options, DistillOptions):  # which needs whole rows of them, from two models and in fp32
        logits = max(logits, 6 * 4 * MIN_ROWS * config.vocab_size)
    answers = isinstance(options, RlOptions) or (isinstance(options, DistillOptions) and options.on_policy)
    cache = rollout_cache_bytes(options) if answers and not backend.uses_host_memory else 0
    return backend.overhead_bytes + weights + logits + cache + SLACK * tokens * (kept + 3 * max(map(sum, layers)))


def rollout_cache_bytes(options: TrainOptions) -> int:
    """The KV cache of a model that answers while it trains. On a CPU it is freed before each update."""
    backend = BACKENDS[options.device]
    limit = 1e9 * options.memory if options.memory else backend.memory()
    return 2**30 if backend.uses_host_memory else max(2**30, int(limit) // 16)


@cache
def parameter_counts(config: ModelConfig) -> tuple[int, int, int]:
    """Parameter counts: of the layers' matrices, of everything else, and of LoRA at rank 1."""
    with torch.device("meta"):
        model = Transformer(config)
    shapes = [(matrix.outputs, matrix.inputs) for _, matrix in named_linears(model.layers)]
    matrices = sum(rows * columns for rows, columns in shapes)
    return matrices, sum(weight.numel() for weight in model.parameters()) - matrices, sum(map(sum, shapes))


def _activation_bytes(layer: LayerConfig, hidden_size: int, size: int, options: TrainOptions) -> tuple[float, float]:
    """The bytes of activations that a layer saves for each token: in the compute type, and in fp32."""
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, GatedDeltaNetConfig):  # it saves about as much as attention of this size
        queries = keys = 2 * mixer.heads * (mixer.key_dim + mixer.value_dim)
    elif isinstance(mixer, Mamba2Config):  # each head has a row of decays as long as a chunk, up to 64
        queries = keys = mixer.heads * (2 * mixer.head_dim + 64)
    elif isinstance(mixer, RecurrentConfig):  # a convolution alone
        queries = keys = mixer.conv_channels
    elif isinstance(mixer, MLAConfig):
        queries = keys = mixer.heads * max(mixer.key_dim + mixer.rope.dim, mixer.value_dim)
    else:
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    if isinstance(mlp, MLPConfig):
        intermediate = (2 + mlp.gated) * mlp.intermediate_size
    else:
        shared = mlp.shared.intermediate_size if mlp.shared else 0
        intermediate = mlp.active * (3 * mlp.expert.intermediate_size + 2 * hidden_size) + 3 * shared
    attention = 2 * (queries + keys)
    narrow = size * (4 * hidden_size + queries + intermediate)
    scans = isinstance(mixer, GatedDeltaNetConfig | Mamba2Config)
    return (narrow, 4 * attention) if scans else (narrow + size * attention, 0)
