"""Compiles each kernel at real sizes for a card of the given compute capability, which need not be here."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tutelage.backends.cuda import launch

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
SHARED_MEMORY = 99 * 1024 if TARGET.arch < 90 else 227 * 1024
COMPILED = []


def only_compile(kernel, grid, *arguments, **settings):
    COMPILED.append(compiled := kernel.warmup(*arguments, grid=grid, **settings))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY, (kernel, compiled.metadata.shared)


driver = {"get_current_target": lambda: TARGET, "get_current_device": int, "get_current_stream": lambda _: 0}
triton.runtime.driver.set_active(SimpleNamespace(**driver))
launch.launch, launch.processors, launch.OVERLAPS = (
    only_compile,
    lambda: 132,
    triton.language.constexpr(TARGET.arch >= 90),
)


def half(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def integers(count):
    return torch.zeros(count, dtype=torch.int32)


def compile_all():
    from tutelage.backends.cuda import elementwise, matmul, matvec, paged_attention, recurrence, tree_attention
    from tutelage.backends.torch.recurrence import StateCache
    from tutelage.packing import pack

    x = elementwise.RmsNorm.apply(half(8, 2560).float(), torch.ones(2560, requires_grad=True), 1e-6, torch.bfloat16)
    x = elementwise.Add.apply(x.float(), elementwise.Glu.apply(x, x, True))
    elementwise.Rope.apply(x.view(8, 10, 256), torch.zeros(8, 64)).sum().backward()
    elementwise.exp_below_peak(half(4, 2**14), torch.zeros(4, 1))

    matvec.matvec(half(1, 2560), [half(64, 2560)])
    for bits in 8, 4:
        weight = pack(torch.zeros(64, 80, 32), torch.zeros(64, 80), bits, 2560)
        matvec.matvec(half(1, 2560), [weight], integers(1).long() if bits == 8 else None)
        matmul.quantized_matmul(half(4 if bits == 4 else 100, 2560), weight)
    matmul.dequantize(weight, torch.bfloat16)

    for width, most in (128, 1), (256, 32):
        keys, tiles = half(4, 16, 2, width), paged_attention.Tiles(*map(integers, [4] * 5), most)
        paged_attention.paged_attention(half(4, 8, width), keys, keys, tiles, 1.0, 4096)
        tree, k = tree_attention.Tree.of(integers(64), integers(64)), half(64, 2, width)
        tree_attention._Attention.apply(
            half(64, 8, width), k, k, tree, 1.0, None if most == 1 else 512
        ).sum().backward()
    paged_attention.append(k, k, keys, keys, integers(64))

    step = recurrence.StepRecurrence({0: StateCache(torch.zeros(1), torch.zeros(1))}, *map(integers, [4] * 3))
    step.causal_conv1d(0, half(4, 6144), half(6144, 1, 4), None)
    q = torch.zeros(4, 16, 128)
    step.scan(0, q, q, half(4, 16, 128), torch.zeros(4, 16), half(4, 16))


if __name__ == "__main__":
    compile_all()
    print(len(COMPILED))
