"""Every backend against `ops`. Their code is run on the CPU, or on their own device where there is one."""

import re
from pathlib import Path

import pytest
import torch

import tutelage
from tutelage import ops
from tutelage.backends import BACKENDS, choose_device
from tutelage.models.linear import DenseLinear
from tutelage.models.quant.rounding import quantize_linear


def cases(width):
    x, heads, angles, weight = (torch.randn(size) for size in [(9, width), (9, 3, width), (9, 16), (32, width)])
    sincos, packed = torch.cat([angles.sin(), angles.cos()], 1), quantize_linear(DenseLinear(weight), 4)
    yield "linear", [x, weight, torch.randn(32)], lambda _: []
    yield "linear", [x], lambda device: [packed.to(device).packed, None]
    yield "norm", [x, weight[0]], lambda _: [None, 0.1, torch.float32]
    yield "norm", [x, weight[0], weight[1]], lambda _: [0.1, torch.float32]
    yield "rope", [heads], lambda device: [sincos.to(device)]
    for activation in ops.ACTIVATIONS:
        yield "activate", [x, activation, torch.randn(9, width)], lambda _: []


def with_gradients(function, inputs, constants, device):
    inputs = [x.detach().to(device).requires_grad_() if torch.is_tensor(x) else x for x in inputs]
    y = function(*inputs, *constants(device))
    return [each.cpu() for each in (y, *torch.autograd.grad(y.sin().sum(), list(filter(torch.is_tensor, inputs))))]


@pytest.mark.parametrize("width", [32, 48, 40], ids=["whole vectors", "partial rope", "ragged"])
@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_has_the_values_and_gradients_of_the_oracle(name, width):
    torch.manual_seed(0)
    backend = BACKENDS[name]
    for op, *arguments in cases(width):
        found = with_gradients(getattr(backend, op), *arguments, name if backend.is_available() else "cpu")
        torch.testing.assert_close(found, with_gradients(getattr(ops, op), *arguments, "cpu"), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("present", "serves", "trains"), [("", "cpu", "cpu"), ("mps", "cpu", "mps"), ("cuda mps", "cuda", "cuda")]
)
def test_the_device_that_auto_takes(monkeypatch, present, serves, trains):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in present)
    monkeypatch.setattr(torch.mps, "is_available", lambda: "mps" in present)
    assert (choose_device("auto"), choose_device("auto", to_train=True)) == (serves, trains)


def test_no_code_outside_the_backends_branches_on_a_device():
    branch = re.compile(r"""\bis_(cpu|cuda|mps)\b|torch\.(cuda|mps)\b|([=!]=| in) [(\[{]?"(cpu|cuda|mps)\"""")
    source = Path(tutelage.__file__).parent
    outside = [path for path in source.rglob("*.py") if not path.is_relative_to(source / "backends")]
    assert len(outside) > 50 and not [path for path in outside if branch.search(path.read_text("utf-8"))]
