"""INT4 weights, fitted layer by layer to what the exact model computes on some text.

The text goes through each layer twice: once exactly, and once through the layers as they have been rounded so far. A
matrix is fitted to turn the second pass's inputs into the first pass's outputs, so it also corrects earlier errors.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from tutelage.backends import kernels
from tutelage.batch import Example, pack
from tutelage.console import Reporter
from tutelage.models.gated_deltanet import GATES
from tutelage.models.linear import Linear, named_linears
from tutelage.models.packed import attention_for, positioned
from tutelage.models.quant.gptq import round_to_int4
from tutelage.models.quant.rounding import Quantized, quantize_linear
from tutelage.models.transformer import Transformer

DAMPING = 0.01  # times the Hessian's mean diagonal; it keeps weights that the text seldom exercises as they are
CORRECTION = 0.4  # the share of earlier layers' error that a matrix corrects; all of it would overfit
_ADDS_TO = {"mixer.out": "mixer_norm", "mlp.down": "mlp_norm"}  # a sublayer's last matrix, and its first norm

Inputs = dict[str, Tensor]


@torch.no_grad()
def calibrate(model: Transformer, texts: Sequence[list[int]], reporter: Reporter) -> None:
    """Round the layers' matrices to 4 bits, in place."""
    config = model.config
    batch = positioned(config, pack([Example.at_end(tokens) for tokens in texts]))
    attend, attend_again = attention_for(model, batch), attention_for(model, batch)
    exact, sincos, embeddings = model.embed(batch.tokens, batch.positions)
    inexact = exact
    adds_to = {} if config.output_norms else _ADDS_TO  # an output norm would undo the correction
    with reporter.progress("Calibrating", len(model.layers)) as show:
        for done, (layer, embedding) in enumerate(zip(model.layers.values(), embeddings, strict=True), 1):
            matrices = dict(named_linears(layer))
            with _inputs_of(layer, [*matrices, *adds_to.values()]) as first:
                exact = layer(exact, sincos, attend, embedding, 0)
            with _inputs_of(layer, list(adds_to.values())) as second:
                fitter = _Fitter(layer, first, second, config.residual_scale)
                for name, matrix in matrices.items():
                    replacement = quantize_linear(matrix) if name in GATES else _Unfitted(name, matrix, fitter)
                    layer.set_submodule(name, replacement)
                inexact = layer(inexact, sincos, attend_again, embedding, 0)
            show(done, "")


@contextmanager
def _inputs_of(layer: nn.Module, names: list[str]) -> Iterator[Inputs]:
    inputs: Inputs = {}

    def keep(name: str, _: nn.Module, given: tuple[Tensor]) -> None:
        inputs[name] = given[0]

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(layer.get_submodule(name).register_forward_pre_hook(partial(keep, name)))
        yield inputs


class _Fitter:
    """Rounds one layer's matrices, given what its modules read in the `first` pass and so far in the `second`."""

    def __init__(self, layer: nn.Module, first: Inputs, second: Inputs, residual_scale: float) -> None:
        self._layer, self._first, self._second, self._residual_scale = layer, first, second, residual_scale
        self._x: Tensor | None = None

    def fit(self, name: str, matrix: Linear, x: Tensor) -> Quantized:
        truth, weight = self._first.pop(name), matrix.dense().float()
        if x is not self._x:  # several matrices read the same x
            self._x, self._hessian = x, _sum_of_products(x, x)
            damping = DAMPING + x.shape[1] / (4 * len(x) + 1) * (len(x) < 4 * x.shape[1])  # a rarely chosen expert
            self._hessian.diagonal().add_(damping * self._hessian.diag().mean() + 1e-8)
            # An expert's tokens differ between the passes, so its rows do not pair up.
            self._drift = torch.zeros_like(self._hessian) if ".experts." in name else _sum_of_products(truth - x, x)
        pull = weight @ self._drift
        if (norm := _ADDS_TO.get(name, "")) in self._first:
            pull += _sum_of_products(self._first[norm] - self._second[norm], x) / self._residual_scale
        target = weight + CORRECTION * torch.linalg.solve(self._hessian, pull.T).T
        self._layer.set_submodule(name, result := Quantized(round_to_int4(target, self._hessian), matrix.bias))
        return result


def _sum_of_products(a: Tensor, b: Tensor) -> Tensor:
    """a^T b, a few rows at a time, so that they stay in the cache."""
    total = a.new_zeros(a.shape[1], b.shape[1])
    for left, right in zip(a.split(2048), b.split(2048), strict=True):
        total += kernels.linear(left.T, right.T, None)
    return total


class _Unfitted(Linear):
    """A placeholder in the second pass, which quantizes its matrix as soon as its inputs are known."""

    def __init__(self, name: str, matrix: Linear, fitter: _Fitter) -> None:
        super().__init__(matrix.outputs, matrix.inputs)
        self._fit, self._matrix, self.bias = partial(fitter.fit, name, matrix), matrix, None

    def dense(self) -> Tensor:
        return self._matrix.dense()

    def forward(self, x: Tensor) -> Tensor:
        result = self._fit(x)
        return kernels.linear(x, result.dense(), result.bias)
