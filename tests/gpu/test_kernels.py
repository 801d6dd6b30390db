import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny import ours, random_tokens, whole

from tutelage import ops
from tutelage.backends.cuda import elementwise, matmul
from tutelage.backends.cuda.matvec import matvec
from tutelage.backends.cuda.paged_attention import Tiles, paged_attention
from tutelage.backends.cuda.tree_attention import TreeAttention
from tutelage.backends.torch.attention import PackedAttention
from tutelage.batch import pack
from tutelage.models.linear import DenseLinear
from tutelage.models.quant.rounding import quantize_linear
from tutelage.packing import dequantize


@pytest.fixture
def random(device):
    torch.manual_seed(0)
    return partial(torch.randn, device=device)


def assert_alike(kernel, oracle, *given, tolerance=1e-4):
    """The results and the gradients. The oracle works in fp32."""
    results = []
    for function, inputs in (kernel, given), (oracle, [x.float() for x in given]):
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = function(*inputs).float()
        weights = torch.arange(out.numel(), device=out.device).sin().view(out.shape)
        results.append([x.float() for x in (out, *torch.autograd.grad((out * weights).sum(), inputs))])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shape", [(37, 72), (3, 2100), (150, 5, 24)])
def test_norm(random, shape):
    x, weight = random(*shape[:-1], shape[-1] + 8)[..., 8:], random(shape[-1])
    kernel, oracle = elementwise.RmsNorm.apply, lambda x, weight, *rest: ops.norm(x, weight, None, *rest)
    assert_alike(*(lambda *given, f=f: f(*given, 1e-3, torch.float32) for f in (kernel, oracle)), x, weight)


@pytest.mark.parametrize(("rows", "rotated"), [(45, 24), (45, 6), (1, 24)])
def test_rope(random, rows, rotated):
    x, sincos = random(45, 7, 24)[:, 2:], random(rows, rotated)
    assert_alike(lambda x: elementwise.Rope.apply(x, sincos), partial(ops.rope, sincos=sincos), x)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gate(random, activation):
    gate, up = (4 * random(3, 2200)).chunk(2, 1)
    kernel = elementwise.Glu.apply
    assert_alike(lambda *x: kernel(*x, activation != "silu"), lambda x, y: ops.activate(x, activation, y), gate, up)


def test_softmax_step(random):
    logits, peak = 5 * random(3, 9000), 30 * random(3, 1)
    logits[0], logits[1, 7] = -torch.inf, -torch.inf
    ours, theirs = ([*step(x := logits.clone(), peak), x] for step in (elementwise.exp_below_peak, ops.exp_below_peak))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(2, 32, 1280), (19, 77, 172), (3, 7, 5)])
def test_quantized_products_are_those_of_the_unpacked_matrix(random, device, bits, rows, outputs, inputs):
    weights = [quantize_linear(DenseLinear(torch.randn(outputs, inputs)), bits).to(device).packed for _ in range(2)]
    x, dense, chosen = (
        random(rows, inputs),
        [dequantize(each).contiguous() for each in weights],
        torch.tensor([1, 0], device=device),
    )
    close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    assert torch.equal(matmul.dequantize(weights[0], torch.float32), dense[0])
    close(matmul.quantized_matmul(x, weights[0]), x @ dense[0].T)
    for matrices in weights, dense:
        close(matvec(x[:1], matrices), x[:1] @ dense[0].T)
        close(matvec(x[:2], matrices, chosen), torch.stack([dense[1] @ x[0], dense[0] @ x[1]]))


@pytest.mark.parametrize(("most", "window"), [(1, 300), (1, 999), (32, 300), (32, 5)])
def test_attention_over_many_scattered_pages(random, device, most, window):
    count = min(most, 27)
    q, (keys, values), pages = random(count, 3, 24), random(2, 30, 16, 1, 24), torch.randperm(30, device=device)
    k, v = (x[pages].flatten(0, 1)[:400] for x in (keys, values))
    mask = ops.causal_mask(torch.arange(400 - count, 400, device=device), torch.arange(400, device=device), window)
    lists = (torch.tensor([value], device=device).int() for value in (0, count, 400 - count, 3))
    found = paged_attention(q, keys, values, Tiles(*lists, F.pad(pages, (3, 0)).int(), most), 0.3, window)
    torch.testing.assert_close(found, ops.attention(q, k, v, 0.3, mask), atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [24, 128, 256] if torch.cuda.is_available() else [24])
@pytest.mark.parametrize("layer", [0, 1], ids=["whole", "window"])
def test_each_token_of_a_prefix_tree_sees_its_own_row(tiny, random, device, layer, width):
    dtype, tolerance = (torch.bfloat16, 0.05) if device == "cuda" else (torch.float32, 1e-4)
    rows = [
        random_tokens(30) + random_tokens(10 * (seed % 2), 9) + random_tokens(19 * seed, seed) for seed in (1, 3, 4)
    ]
    config, batch = ours(tiny("qwen2")).config, pack(list(map(whole, [*rows, random_tokens(32, 7)])), device=device)
    given = [random(len(batch.tokens), heads, width, dtype=dtype) for heads in (4, 2, 2)]
    kernel, oracle = (
        partial(kind(config, batch), layer, scale=width**-0.5) for kind in (TreeAttention, PackedAttention)
    )
    real = batch.rows > 0
    assert_alike(lambda *x: kernel(*x)[real], lambda *x: oracle(*x)[real], *given, tolerance=tolerance)


def test_the_kernels_compile_for_a_consumer_card():
    """The interpreter would run code that the compiler refuses, and tiles that only the largest cards have room for."""
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "86"]
    assert int(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})) > 20
