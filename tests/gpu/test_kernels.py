import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from tiny import ours, random_tokens, whole

from tutelage.backends.cuda.flash_attention import FlashAttention
from tutelage.backends.torch.attention import PackedAttention
from tutelage.batch import pack
from tutelage.models.linear import DenseLinear
from tutelage.models.quant.rounding import quantize_linear
from tutelage.packing import dequantize, unpack_rows


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 256), (19, 45, 172), (3, 7, 5)])
def test_the_quantized_matmul_is_that_of_the_unpacked_matrix(device, bits, rows, outputs, inputs):
    from tutelage.backends.cuda.matmul import quantized_matmul

    torch.manual_seed(0)
    weight, x = (
        quantize_linear(DenseLinear(torch.randn(outputs, inputs)), bits).to(device).packed,
        torch.randn(rows, inputs).to(device),
    )
    torch.testing.assert_close(quantized_matmul(x, weight), x @ dequantize(weight).T, atol=1e-4, rtol=0)
    assert torch.equal(
        unpack_rows(weight, ids := torch.tensor([6, 0, outputs - 1], device=device)), dequantize(weight)[ids]
    )


def test_attention_over_many_scattered_pages(device):
    from tutelage.backends.cuda.paged_attention import paged_attention

    torch.manual_seed(0)
    q, (keys, values), table = torch.randn(1, 4, 24), torch.randn(2, 30, 16, 2, 24), torch.randperm(30)[None].int()
    k, v = (pages[table[0].long()].flatten(0, 1)[100:400].transpose(0, 1) for pages in (keys, values))
    expected = F.scaled_dot_product_attention(q.transpose(0, 1), k, v, scale=0.3, enable_gqa=True).transpose(0, 1)
    given = (x.to(device) for x in (q, keys, values, F.pad(table[0], (3, 0)), torch.tensor([399]), torch.tensor([3])))
    torch.testing.assert_close(paged_attention(*given, 0.3, window=300).cpu(), expected)


def test_the_kernels_compile_for_a_gpu():
    """The interpreter would run code that the compiler refuses."""
    script = """
import triton
from triton.backends.compiler import GPUTarget
from tutelage.backends.cuda import matmul, paged_attention

def build(kernel, types, **constants):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]

for bits in 8, 4:
    build(matmul._matmul, "*bf16 *i32 *fp16 *bf16 i32 i32", inputs=896, BITS=bits, ROWS=16, OUTPUTS=32, WORDS=32)
sizes = dict(HEADS=14, KV_HEADS=2, WIDTH=64, PADDED=64, TOKENS=128, PAGE=16)
build(paged_attention._attend, "*bf16 *bf16 *bf16 *bf16 *i32 *i32 *i32 fp32 i32", **sizes)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def as_documented(q, k, v, q_edges, k_edges, longest_q, longest_k, scale, window_size):
    """`varlen_attn` in plain torch: in each sequence, the last query lines up with the last key."""
    parts = []
    for own in zip(
        q.tensor_split(q_edges[1:-1].long()), *(x.tensor_split(k_edges[1:-1].long()) for x in (k, v)), strict=True
    ):
        queries, keys = len(own[0]), len(own[1])
        assert queries <= longest_q and keys <= longest_k
        back = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        mask = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] < 0))
        parts.append(
            F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in own), mask, scale=scale).transpose(0, 1)
        )
    return torch.cat(parts)


def test_flash_attention_is_given_each_segments_own_keys(tiny, device, monkeypatch):
    dtype, tolerance = (torch.bfloat16, 0.05) if device == "cuda" else (torch.float32, 1e-5)
    if device == "cpu":
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", as_documented)
    rows = [
        whole(random_tokens(30) + random_tokens(10 * (seed % 2), 9) + random_tokens(5 * seed, seed))
        for seed in range(1, 5)
    ]
    config, batch = ours(tiny("qwen2")).config, pack([*rows, whole(random_tokens(12, 7))], device=device)
    given = [
        torch.randn(len(batch.tokens), heads, 16, device=device, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)
    ]
    for layer in 0, 1:  # the second has a window
        outs = [kind(config, batch)(layer, *given, 0.25)[batch.rows > 0] for kind in (FlashAttention, PackedAttention)]
        results = [[out, *torch.autograd.grad(out.float().sin().sum(), given)] for out in outs]
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
