"""The fused kernels of a CPU against torch's own operations, forwards and backwards."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from tiny import random_tokens, whole

from tutelage.backends import kernels
from tutelage.backends.cpu.backend import tree_of
from tutelage.backends.cpu.train import autograd as fused
from tutelage.backends.cpu.train.call import Word
from tutelage.batch import lineage, pack

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
in_both_types = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture(autouse=True)
def on_any_processor_and_three_threads(monkeypatch):
    monkeypatch.setattr(fused, "WORDS", {torch.float32: Word.FP32, torch.bfloat16: Word.BF16})
    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    yield
    torch.set_num_threads(threads)  # Numba's start sets OpenMP to every core, and the patch hid that from `dispatch`
    torch.manual_seed(0)


def assert_same(ours, theirs, *inputs):
    """Their side works in fp64."""
    results = []
    for function, given in (ours, inputs), (theirs, [x.double() for x in inputs]):
        y = function(*(given := [x.detach().requires_grad_() for x in given]))
        slope = torch.arange(y.numel()).view(y.shape).sin().bfloat16()
        results.append([y, *torch.autograd.grad(y, given, slope.to(y.dtype))])
    tolerance = max(TOLERANCE[x.dtype] for x in (*inputs, results[0][0]))
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found.double(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("word", Word, ids=lambda word: word.name)
def test_matmuls_of_every_layout_and_edge(word):
    dtype = torch.float32 if word == Word.FP32 else torch.bfloat16
    fused.WORDS[dtype] = word
    shapes = [(16, 16, 16), (9, 48, 80), (48, 37, 16), (1043, 16, 48), (16, 4112, 32), (80, 1, 176)]
    taken = 0
    for (rows, depth, columns), trans_a, trans_b, b_type, out_type, add in product(
        shapes, (False, True), (False, True), TOLERANCE, TOLERANCE, (False, True)
    ):
        a = torch.randn(depth, rows).to(dtype).T if trans_a else torch.randn(rows, depth + 16).to(dtype)[:, :depth]
        b = torch.randn(columns, depth).to(b_type).T if trans_b else torch.randn(depth, columns).to(b_type)
        around = torch.randn(rows + 1, columns + 16).to(out_type)
        expected = around.double()
        b = b.to(dtype).to(b_type) if word == Word.INT16 or not fused.supports_matmul(a, b) else b
        expected[:rows, :columns].mul_(add).add_(a.double() @ b.to(dtype).double(), alpha=0.5)
        if add:
            fused.matmul(a, b, onto=around[:rows, :columns], scale=0.5)
        else:
            around[:rows, :columns] = fused.matmul(a, b, scale=0.5, dtype=out_type)
        taken += fused.supports_matmul(a, b)
        rounded = torch.bfloat16 in (out_type, out_type if fused.supports_matmul(a, b) else dtype)
        tolerance = 1e-3 + 0.1 * rounded + 4e-5 * depth * (word == Word.INT16)
        torch.testing.assert_close(around.double(), expected, atol=tolerance, rtol=2**-7 * rounded)
    assert taken == 120


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_integer_products_never_overflow_and_round_less_than_bf16_does(size):
    fused.WORDS[torch.bfloat16] = Word.INT16
    a = torch.randn(16, 2560)
    a[0], a[1], a[2, 7], a[3] = 1, 0, 1e4, torch.eye(2560)[5]  # the largest sum, no norm, an outlier, the largest value
    a = (size * a).bfloat16()
    for b in a.T, -a.T.contiguous():
        errors = fused.matmul(a, b, dtype=torch.float32) - a.double() @ b.double()
        assert (errors.abs() <= 2**-9 * a.double().norm(dim=1, keepdim=True) * b.double().norm(dim=0)).all()
    b = torch.randn(2560, 32).bfloat16()
    exact = a[4:].double() @ b.double()
    assert (fused.matmul(a[4:], b, dtype=torch.float32) - exact).norm() < (exact.bfloat16() - exact).norm() / 2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_integer_products_hide_no_number_that_is_not_finite(bad):
    fused.WORDS[torch.bfloat16] = Word.INT16
    a, b = torch.randn(2, 16, 16).bfloat16()
    a[3, 5] = b[2, 9] = bad
    assert torch.equal(fused.matmul(a, b).isfinite(), (a.float() @ b.float()).isfinite())


@in_both_types
def test_a_linear_layer_with_a_master_weight(dtype):
    assert_same(fused.Linear.apply, F.linear, torch.randn(21, 48).to(dtype), torch.randn(80, 48))


@in_both_types
@pytest.mark.parametrize("shape", [(7, 48), (5, 3, 16)])
def test_a_norm(dtype, shape):
    assert_same(
        lambda x, weight: fused.RmsNorm.apply(x, weight, 0.1, dtype),
        lambda x, weight: F.rms_norm(x, shape[-1:], weight, 0.1),
        *(torch.randn(shape).to(dtype), torch.randn(shape[-1])),
    )


@in_both_types
@pytest.mark.parametrize(("width", "rows"), [(32, 7), (48, 7), (32, 1)])
def test_rope_of_all_or_a_part_by_each_rows_angles_or_the_same(dtype, width, rows):
    angles = torch.randn(rows, 16)

    def rotated(x):
        pairs = torch.complex(x[..., :16], x[..., 16:32]) * (1j * angles[:, None]).exp()
        return torch.cat([pairs.real, pairs.imag, x[..., 32:]], -1)

    sincos = torch.cat([angles.sin(), angles.cos()], 1)
    assert_same(lambda x: fused.Rope.apply(x, sincos), rotated, torch.randn(7, 3, width).to(dtype))


@in_both_types
@pytest.mark.parametrize("gelu", [False, True])
def test_glu(dtype, gelu):
    activation = partial(F.gelu, approximate="tanh") if gelu else F.silu
    for size in 3, 300:
        x, up = (size * torch.randn(7, 48)).to(dtype), torch.randn(7, 48).to(dtype)
        assert_same(lambda x, up: fused.Glu.apply(x, up, gelu), lambda x, up: activation(x) * up, x, up)


@in_both_types
@pytest.mark.parametrize("window", [None, 1, 20])
def test_attention_over_a_tree(dtype, window):
    stem = random_tokens(41)
    rows = [stem + random_tokens(9 * (seed % 2), 9) + random_tokens(11 * seed, seed) for seed in range(1, 6)]
    batch = pack([whole(row) for row in (*rows, stem[:20], random_tokens(3, 7), random_tokens(70, 8))])
    owner = [index for index, segment in enumerate(batch.segments) for _ in range(segment.start, segment.stop)]
    related = torch.tensor([[key in lineage(batch.segments, query) for key in owner] for query in owner]).tril()
    seen = related & (batch.positions[:, None] - batch.positions < (window or 1000))

    def plain(*given):
        heads = (x.transpose(0, 1) for x in given)
        return F.scaled_dot_product_attention(*heads, seen, scale=0.3, enable_gqa=True).transpose(0, 1)

    given = (torch.randn(len(owner), heads, width).to(dtype) for heads, width in [(4, 48), (2, 48), (2, 16)])
    if window == 1:  # where q and k have no gradient to compare with
        q, k, v = given
        torch.testing.assert_close(fused.Attention.apply(q, k, v, tree_of(batch), 0.3, 1), plain(q, k, v))
    else:
        assert_same(lambda *qkv: fused.Attention.apply(*qkv, tree_of(batch), 0.3, window), plain, *given)


def test_shapes_that_differ_never_reach_a_kernel():
    x, row = torch.randn(16, 32), torch.randn(1, 32)
    torch.testing.assert_close(kernels.activate(x, "silu", row), F.silu(x) * row)
    for wrong in (
        lambda: fused.matmul(x, torch.ones(16, 32)),
        lambda: fused.matmul(x, torch.ones(32, 32), onto=torch.ones(8, 32)),
        lambda: kernels.norm(x, torch.ones(16), None, 0.1, torch.float32),
        lambda: kernels.rope(x[:, None], torch.ones(5, 32)),
        lambda: kernels.rope(x[:, None], torch.ones(16, 64)),
    ):
        with pytest.raises(RuntimeError):
            wrong()
