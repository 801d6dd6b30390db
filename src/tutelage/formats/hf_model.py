"""Loads and saves the weights of a Hugging Face model folder."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutelage.config import ModelConfig
from tutelage.console import Reporter
from tutelage.errors import UserError
from tutelage.formats import version_1
from tutelage.formats.adapter import Adapter, Weights
from tutelage.formats.files import read_json, write_json
from tutelage.formats.hf_config import family_of, parse_config, text_family, text_model, with_layers
from tutelage.formats.hf_layout import NOT_TEXT, Place, bare, embedding_name, layout
from tutelage.formats.hub import ADAPTER_WEIGHTS, Source
from tutelage.formats.quantized import WEIGHTS, load_quantized, stored_bits
from tutelage.formats.tensors import open_tensors, write_one_by_one
from tutelage.hardware import return_free_memory
from tutelage.models.family import Family
from tutelage.models.linear import Convert, DenseLinear, Linear, named_linears
from tutelage.models.multi_lora import Updates
from tutelage.models.transformer import Transformer

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 4 * 2**30

_ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}  # how transformers tells that a head is scalar
_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")  # constants that old checkpoints stored


def raw_config(source: Source) -> dict[str, Any]:
    """config.json, as it would be for this model in floats, with any adapter merged, and with no vision tower."""
    if source.base:
        raw, adapter = raw_config(source.base), Adapter(source, family := load_family(source.base))
        raw |= {"vocab_size": adapter.vocab_size(load_config(source.base).vocab_size)}
        if adapter.scalar:
            raw |= {"architectures": [family.architecture(scalar=True)]} | _ONE_LABEL
        raw |= version_1.adapter_facts(source) | json.loads(adapter.metadata.get("config", "{}"))
    else:
        raw = text_model(read_json(source.folder / "config.json"))
    if stored_bits(source):
        del raw["quantization_config"]
    return with_layers(raw, source.layers) if source.layers else raw


def load_family(source: Source) -> Family:
    with _loading(source):
        return family_of(text_model(read_json(source.file("config.json"))))


def tower_family(source: Source) -> Family | None:
    """`text_family` of a checkpoint that also holds a vision or audio tower."""
    return text_family(read_json(source.file("config.json")))


def announce_text_only(source: Source, reporter: Reporter) -> None:
    if tower_family(source):
        reporter.once(f"{source.short_name} also has parts for images or sound. Only its text model is loaded.")


@contextmanager
def _loading(source: Source) -> Iterator[None]:
    """Names the model in a refusal."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot load {source.name}: {str(error).removesuffix('.')}.") from None


def load_config(source: Source) -> ModelConfig:
    with _loading(source):
        if source.base:
            load_config(source.base)
        return parse_config(raw_config(source))


def check_head(source: Source, *, scalar: bool) -> None:
    """Refuse a language model where a reward model is wanted, and the reverse."""
    if load_config(source).scalar != scalar:
        raise UserError(
            f"{source.name} is not a reward model. `tutelage reward` makes one from it."
            if scalar
            else f"{source.name} is a reward model: it scores answers and cannot write them. Give it as --reward."
        )


def check_weights(source: Source) -> None:
    """Fetch them, and refuse a file that is missing or cut off."""
    for path in _weight_files(source):
        with open_tensors(path):
            pass


def _weight_files(source: Source) -> list[Path]:
    if source.base:
        return [source.weights(ADAPTER_WEIGHTS), *_weight_files(source.base)]
    if stored_bits(source):
        return [source.weights(WEIGHTS)]
    index = {} if (source.folder / SINGLE).exists() else read_json(source.folder / INDEX).get("weight_map", {})
    shards = {shard for name, shard in index.items() if not NOT_TEXT.fullmatch(name)}
    return [source.weights(name) for name in sorted(shards or [SINGLE])]


def load_model(source: Source, convert: Convert | None = None, *, mapped: bool = False) -> Transformer:
    """A model in evaluation mode. Its matrices keep the type that they were stored in, and its vectors are fp32.

    `convert` gets each projection as soon as it is read, so a model that is to be quantized is never held in floats.
    `mapped` leaves the weights in their files, for a caller that will take only parts of them.
    """
    return_free_memory()  # left by an earlier model
    config, family = load_config(source), load_family(source)
    if stored_bits(source):
        return _dequantized(load_quantized(source, config), convert)
    with _loading(source), ExitStack() as stack:
        stored = _open_weights(source, stack, mapped)

        def read(name: str) -> Tensor:
            if bare(name) not in stored:
                raise UserError(f"its weights lack {name}")
            return stored[bare(name)]()

        if config.tied and "lm_head.weight" in stored:  # believe the weights over the config
            config = replace(config, tied=torch.equal(read("lm_head.weight"), read(embedding_name(family))))
        model = Transformer(config)
        for _, matrix in named_linears(model):  # free these at once, or each read would fault in fresh pages
            matrix.dense().data = torch.empty(()).expand(matrix.outputs, matrix.inputs)
        places = layout(family, model, source.layers)
        wanted, unused = {bare(name) for place in places for name in place.tensors.values()}, family.unused(config)
        extra = {name for name in set(stored) - wanted - {"lm_head.weight"} if not name.startswith(tuple(unused))}
        if extra and not source.layers:
            raise UserError(f"its config.json has no place for the weight {min(extra)}")
        for place in places:
            for key, name in place.tensors.items():
                parameters = [getattr(model.get_submodule(ours), key) for ours in place.ours]
                tensor = read(name).t() if place.transposed else read(name)
                if not _fill(parameters, tensor.float() + place.offset if place.offset else tensor, mapped):
                    raise UserError(f"the shape or type of {name} does not fit config.json")
            for ours in place.ours:
                if convert and isinstance(module := model.get_submodule(ours), Linear):
                    model.set_submodule(ours, convert(ours, module))
    return model.eval()


def load_updates(source: Source) -> Updates | None:
    """An adapter's A and B for each of its base's linears. None if it is anything more, and so has to be merged."""
    assert source.base
    config, family = load_config(source), load_family(source)
    if config != load_config(source.base) or not (stored := Adapter(source, family).updates()):
        return None
    model = Transformer(config)  # for its shapes: matrices that are never written take no memory
    linears, updates = dict(named_linears(model.layers, "layers.")), Updates()
    for place in layout(family, model):
        if bare(place.name) in stored and set(place.ours) <= linears.keys():
            (a, b), outputs = stored.pop(bare(place.name)), [linears[ours].outputs for ours in place.ours]
            if (a.shape[1:], b.shape) != ((linears[place.ours[0]].inputs,), (sum(outputs), len(a))):
                return None
            updates |= {ours: (a, part) for ours, part in zip(place.ours, b.split(outputs), strict=True)}
    return None if stored else updates


def _open_weights(source: Source, stack: ExitStack, mapped: bool) -> Weights:
    if base := source.base:
        tied, vocab_size = load_config(base).tied, load_config(source).vocab_size
        weights = _open_weights(base, stack, mapped)
        return Adapter(source, load_family(base)).merged(weights, tied=tied, vocab_size=vocab_size)
    if stored_bits(source):
        model = load_quantized(source, load_config(source))
        places = layout(load_family(source), model)
        return {bare(tensor.name): tensor.make for place in places for tensor in _stored(model, place)}
    files = [stack.enter_context(open_tensors(path, mapped=mapped)) for path in _weight_files(source)]
    return {
        bare(name): partial(file.get_tensor, name)
        for file in files
        for name in file.keys()  # noqa: SIM118
        if not (_DERIVED.fullmatch(name) or NOT_TEXT.fullmatch(name))
    }


def _dequantized(model: Transformer, convert: Convert | None) -> Transformer:
    for name, projection in named_linears(model):
        dense = DenseLinear(projection.dense(), projection.bias)
        model.set_submodule(name, convert(name, dense) if convert else dense)
    return model


def _fill(parameters: list[Tensor], stacked: Tensor, mapped: bool) -> bool:
    sizes = [len(parameter) for parameter in parameters]
    if stacked.shape != (sum(sizes), *parameters[0].shape[1:]) or not stacked.is_floating_point():
        return False
    for parameter, part in zip(parameters, stacked.split(sizes), strict=True):
        parameter.data = part.float() if part.ndim == 1 else part if mapped else part.contiguous()
    return True


def save_model(folder: Path, model: Transformer, raw: dict[str, Any], shard_bytes: int = SHARD_BYTES) -> None:
    """Save the effective weights (LoRA merged, dequantized) in fp32, computing one tensor at a time.

    config.json comes last, so a folder that has one is whole.
    """
    shards: list[list[_Stored]] = []
    filled = total = 0
    for tensor in (tensor for place in layout(family_of(raw), model) for tensor in _stored(model, place)):
        size = 4 * math.prod(tensor.shape)
        if not shards or filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled, total = filled + size, total + size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
        write_one_by_one(
            folder / filename,
            {name: (shape, torch.float32) for name, shape, _ in shard},
            (make() for _, _, make in shard),
        )
        weight_map |= {tensor.name: filename for tensor in shard}
    if shards[1:]:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})

    facts = {
        "architectures": [family_of(raw).architecture(model.config.scalar)],
        "vocab_size": model.config.vocab_size,
        "tie_word_embeddings": model.config.tied,
        "dtype": "float32",
        "torch_dtype": "float32",  # what transformers 4 reads
    }
    if model.per_layer:
        facts["vocab_size_per_layer_input"] = model.config.vocab_size
    write_json(folder / "config.json", raw | facts)


class _Stored(NamedTuple):
    name: str
    shape: Sequence[int]
    make: Callable[[], Tensor]


def _stored(model: Transformer, place: Place) -> Iterator[_Stored]:
    matrices = [module for name in place.ours if isinstance(module := model.get_submodule(name), Linear)]
    if not matrices:
        for key, name in place.tensors.items():
            tensor = getattr(model.get_submodule(place.ours[0]), key)
            yield _Stored(name, tensor.shape, partial(tensor.detach().sub, place.offset))
        return

    @torch.no_grad()
    def weight() -> Tensor:
        stacked = torch.cat([matrix.dense() for matrix in matrices]) if matrices[1:] else matrices[0].dense()
        return stacked.T if place.transposed else stacked

    shape = sum(matrix.outputs for matrix in matrices), matrices[0].inputs
    yield _Stored(f"{place.name}.weight", shape[::-1] if place.transposed else shape, weight)
    if biases := [matrix.bias for matrix in matrices if matrix.bias is not None]:
        yield _Stored(f"{place.name}.bias", shape[:1], partial(torch.cat, biases))
