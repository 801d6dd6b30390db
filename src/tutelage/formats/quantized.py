"""A quantized model's folder. Its tensors lie in the kernels' own layout, so loading only maps the file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tutelage.config import ModelConfig
from tutelage.errors import UserError
from tutelage.formats.files import check_version, read_json, write_json
from tutelage.formats.hub import Source
from tutelage.formats.tensors import open_tensors, write_tensors
from tutelage.models.linear import named_linears
from tutelage.models.quant.rounding import Quantized
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP, LANES, QuantizedWeight

FORMAT_VERSION = 1
WEIGHTS = "model.quantized.safetensors"  # under the usual name, other programs would take it for a model of theirs


def stored_bits(source: Source) -> int | None:
    """The bits of a folder that `save_quantized` wrote."""
    settings = read_json(source.folder / "config.json").get("quantization_config") or {}
    if source.base or settings.get("quant_method") != "tutelage":
        return None
    check_version(source.folder / "config.json", settings["format_version"], FORMAT_VERSION)
    return settings["bits"]


def save_quantized(folder: Path, model: Transformer, raw: dict[str, Any], bits: int) -> None:
    """config.json comes last, so a folder that has one is whole."""
    write_tensors(folder / WEIGHTS, model.state_dict())
    settings = {"quant_method": "tutelage", "format_version": FORMAT_VERSION, "bits": bits}
    write_json(folder / "config.json", raw | {"quantization_config": settings})


def load_quantized(source: Source, config: ModelConfig) -> Transformer:
    if source.layers:
        raise UserError(f"{source.name} is quantized. Take layers from the model that it was made from.")
    with open_tensors(source.weights(WEIGHTS), mapped=True) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    model = Transformer(replace(config, tied="unembedding.values" not in tensors))
    try:
        for name, empty in named_linears(model):
            if (stored := tensors.get(f"{name}.values")) is not None:
                # The kernels check no bounds, so the shapes are ours, and loading checks the file against them.
                shape = -(-empty.outputs // LANES), -(-empty.inputs // GROUP)
                values = torch.empty(*shape, 4 if stored.shape[2:3] == (4,) else 8, LANES, 4, dtype=torch.int8)
                packed = QuantizedWeight(
                    values, values.new_empty(*shape, LANES, dtype=torch.float16), empty.outputs, empty.inputs
                )
                model.set_submodule(name, Quantized(packed, empty.bias))
        if any(
            name in tensors and tensors[name].element_size() != own.element_size()
            for name, own in model.named_buffers()
        ):
            raise RuntimeError
        model.load_state_dict(tensors, assign=True)
    except RuntimeError:
        raise UserError(f"Cannot load {source.name}: its weights do not fit its config.json.") from None
    return model.eval()
