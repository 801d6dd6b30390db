"""Round-to-nearest quantization to INT8 and INT4, with a scale for each group of inputs."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor

from tutelage.backends import BACKENDS, kernels
from tutelage.config import ModelConfig
from tutelage.models.gated_deltanet import GATES
from tutelage.models.linear import Convert, DenseLinear, Linear, has_flat_columns, named_linears, swap
from tutelage.models.transformer import Transformer
from tutelage.packing import GROUP, LANES, QuantizedWeight, dequantize

BITS = {"int8": 8, "int4": 4}

# The integer that a group's largest weight becomes. INT4 uses its one spare negative value for it.
SERVING_PEAK = {8: 127, 4: -8}
# QLoRA's base lies on another grid. On the serving grid, a merged update of under half a step would round to nothing.
TRAINING_PEAK = {8: 120, 4: -8}

SLAB = 64 * LANES  # outputs rounded at a time, which bounds the fp32 scratch of a large vocabulary


class Quantized(Linear):
    layout = "quantized"
    values: Tensor
    scales: Tensor

    def __init__(self, packed: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(packed.outputs, packed.inputs)
        self.register_buffer("values", packed.values)
        self.register_buffer("scales", packed.scales)
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def packed(self) -> QuantizedWeight:
        return QuantizedWeight(self.values, self.scales, self.outputs, self.inputs)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.packed, self.bias)

    def lookup(self, ids: Tensor) -> Tensor:
        return kernels.embedding(ids, self.packed)

    def dense(self) -> Tensor:
        return dequantize(self.packed)


def quantize_linear(source: Linear, bits: int = 8, peaks: dict[int, int] = SERVING_PEAK) -> Quantized:
    weight, shape = source.dense().detach(), (-(-source.outputs // LANES), -(-source.inputs // GROUP))
    empty = partial(BACKENDS[weight.device.type].empty_weight, device=weight.device)
    scales, values = empty((*shape, LANES), dtype=torch.float16), empty((*shape, bits, LANES, 4), dtype=torch.int8)
    for slab, *parts in zip(weight.split(SLAB), values.split(SLAB // LANES), scales.split(SLAB // LANES), strict=True):
        kernels.quantize_into(slab, peaks[bits], *parts)
    return Quantized(QuantizedWeight(values, scales, source.outputs, source.inputs), source.bias)


def quantized_bytes(config: ModelConfig, bits: int) -> int:
    """The approximate size of a model's matrices once they are quantized for serving."""
    return sum(
        int(matrix.outputs * matrix.inputs * ((bits if name.startswith("layers.") else 8) / 8 + 2 / GROUP))
        for name, matrix in named_linears(Transformer(config))
    )


def layer_quantizer(bits: int, peaks: dict[int, int]) -> Convert:
    """Quantizes the layers' matrices. With `TRAINING_PEAK` that is the frozen base of QLoRA (Dettmers et al., 2023)."""

    def convert(name: str, linear: Linear) -> Linear:
        own = 8 if name.endswith(GATES) else bits
        return quantize_linear(linear, own, peaks) if name.startswith("layers.") else linear

    return convert


@torch.no_grad()
def quantize_vocabulary(model: Transformer) -> Transformer:
    """Quantize the embedding and the LM head, always to 8 bits, since their error goes straight to the logits."""
    if not model.config.logit_cap and has_flat_columns(head := model.head.dense()):
        # Centre each column and move its spread into the norm, which shrinks the outlier activations.
        centred = head - head.float().mean(0)
        spreads = centred.std(0) + 1e-8
        model.unembedding, model.norm = DenseLinear(centred.div_(spreads)), deepcopy(model.norm)
        for parameter in model.norm.parameters():
            parameter.mul_(spreads)
    model.map_vocabulary(quantize_linear)
    if model.per_layer:
        model.per_layer.projection = quantize_linear(model.per_layer.projection)
    return model


class ServingCopy:
    """An INT8 copy of a model in training. `refresh` quantizes again only what is trained."""

    def __init__(self, source: Transformer) -> None:
        self._source = source
        self.model = quantize_vocabulary(source.twin()).eval()
        swap(self.model.layers, quantize_linear)

    @torch.no_grad()
    def refresh(self) -> None:
        for name, linear in named_linears(self._source.layers):
            self.model.layers.set_submodule(name, quantize_linear(linear))
        if any(parameter.requires_grad for parameter in self._source.embedding.parameters()):
            fresh = quantize_vocabulary(self._source.twin())
            for name in "embedding", "unembedding", "norm", "per_layer":
                setattr(self.model, name, getattr(fresh, name))
