import os
import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import llvmlite.binding
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from llvmlite import ir

from tutelage import ops
from tutelage.backends import kernels
from tutelage.backends.cpu.decode.dot import emit_product
from tutelage.backends.cpu.decode.instruction import STEP
from tutelage.backends.cpu.decode.record import Recorder
from tutelage.backends.cpu.decode.replay import replay
from tutelage.backends.cpu.simd import FLOATS, Emitter
from tutelage.backends.torch.recurrence import ChunkedRecurrence
from tutelage.batch import Segment
from tutelage.engine.prepacked import Prepacked
from tutelage.models.linear import DenseLinear
from tutelage.models.norm import FixedNorm
from tutelage.models.quant.rounding import quantize_linear


def compiled(function, x, threads=2, slots=None):
    recorder = Recorder(len(x))
    value, buffer = recorder.input(x.shape[1], torch.float32)
    program, step = recorder.finish(function(value)), np.zeros(1, STEP)
    buffer[:], step["rows"] = x.numpy(), len(x)
    step["slots"] = 0 if slots is None else slots.data_ptr()
    replay(program.instructions, step, threads)
    return torch.from_numpy(program.result.copy())


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def in_eight_bits(x):
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = groups.abs().amax(-1, keepdim=True) + 1e-30
    return ((groups * (127 / peaks)).round() * (peaks / 127)).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signs_only", [False, True], ids=["normal", "extreme"])
def test_a_product_is_exact_for_inputs_rounded_to_eight_bits(bits, signs_only):
    x, weight = random(7, 172), random(45, 172)
    if signs_only:  # every integer at its limit, where a 16-bit sum would saturate
        x, weight = x.sign(), weight.sign()
        x[0], weight[0], x[1] = 1, 1, 0
    projection = quantize_linear(DenseLinear(weight, random(45)), bits)
    torch.testing.assert_close(
        compiled(projection, x), ops.linear(in_eight_bits(x), projection.packed, projection.bias), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 6, 7, 11])
def test_a_product_with_exact_weights_matches_torch_whatever_shares_its_step(dtype, rows):
    x, weight, bias = random(rows, 172), random(45, 172).to(dtype).float(), random(45)
    projection = Prepacked(DenseLinear(weight, bias), dtype)
    torch.testing.assert_close(found := compiled(projection, x), F.linear(x, weight, bias), atol=1e-4, rtol=0)
    assert torch.equal(found, torch.cat([compiled(projection, row[None], threads=1) for row in x]))
    assert torch.equal(projection.dense(), weight)


@pytest.mark.parametrize(("bits", "steps"), [(8, 254), (4, 8)])
def test_a_rounded_weight_stays_within_its_step(bits, steps):
    weight = random(45, 192)
    error = (quantize_linear(DenseLinear(weight), bits).dense() - weight).abs()
    assert (error.view(-1, 32).amax(1) <= 1.15 * weight.view(-1, 32).abs().amax(1) / steps).all()


@pytest.mark.parametrize(("bits", "peak"), [(8, 127), (8, 120), (4, -8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernel_rounds_as_torch_does_and_keeps_damage(bits, peak, dtype):
    weight = random(1100, 70).to(dtype)
    weight[3], weight[4, 40], weight[7, :2] = 0, 900, torch.tensor([-9, 9])
    ours = quantize_linear(DenseLinear(weight), bits, {bits: peak})
    ops.quantize_into(weight, peak, values := torch.empty_like(ours.values), scales := torch.empty_like(ours.scales))
    assert torch.equal(ours.values, values) and torch.equal(ours.scales, scales)
    weight[5, 0], weight[6, 69] = torch.nan, torch.inf
    assert (~quantize_linear(DenseLinear(weight), bits).dense().isfinite()).any(1).nonzero().flatten().tolist() == [
        5,
        6,
    ]


def test_a_row_does_not_depend_on_its_neighbours_or_the_threads():
    projection, x = quantize_linear(DenseLinear(random(200, 96))), random(9, 96)
    alone = torch.cat([compiled(projection, row[None], threads=1) for row in x])
    assert torch.equal(compiled(projection, x, threads=5), alone)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations_match_torch_far_from_zero_too(activation):
    x = torch.cat([random(3, 50) * 3, random(1, 50) * 200])
    expected = ops.ACTIVATIONS[activation](x) * x
    torch.testing.assert_close(
        compiled(lambda v: kernels.activate(v, activation, v), x), expected, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("bias", [None, random(50) + 1], ids=["rms", "layer"])
def test_norms_match_torch(bias):
    x, weight = random(5, 50) + 3, random(50)
    expected = F.rms_norm(x, [50], weight, 1e-5) if bias is None else F.layer_norm(x, [50], weight, bias, 1e-5)
    torch.testing.assert_close(compiled(lambda v: kernels.norm(v, weight, bias, 1e-5, torch.float32), x), expected)


def test_a_cap_matches_torch():
    x = torch.cat([random(3, 50) * 30, random(1, 50) * 2000])
    torch.testing.assert_close(compiled(lambda v: kernels.softcap(v, 30.0), x), ops.softcap(x, 30.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("delta_rule", [True, False])
def test_the_recurrent_kernels_match_the_chunked_form_across_steps(delta_rule):
    widths, lengths = [2 * 20, 2 * 20, 4 * 36, 4, 4], [50, 1, 37]
    x, taps, offset, rate = random(88, 232) / 4, random(232, 1, 4), random(4), torch.linspace(-5, 1, 4)
    bias = None if delta_rule else random(232) / 4

    def layer(x, causal_conv1d, scan):
        q, k, v, beta, dt = causal_conv1d(x).split(widths, -1)
        q, k = (FixedNorm(20, 1e-6, 20**-0.5)(y.unflatten(-1, (-1, 20))) for y in (q, k))
        v, dt = v.unflatten(-1, (-1, 36)), kernels.softplus(dt, offset)
        v = v if delta_rule else v * dt.unflatten(-1, (-1, 1)) * (offset[:, None] / 8)
        return scan(q, k, v, dt * -rate.exp(), beta if delta_rule else None).flatten(-2)

    forest = ChunkedRecurrence([Segment(0, 50, None), Segment(50, 51, None), Segment(51, 88, None)], x.device)
    expected = layer(x, lambda x: forest.causal_conv1d(0, x, taps, bias), partial(forest.scan, 0))
    slots, table = torch.arange(3).repeat_interleave(torch.tensor(lengths)).int(), torch.tensor([2, 0, 1]).int()
    tails, states = torch.zeros(3, 3 * 256), torch.zeros(3, 4 * 20 * 64)
    traced = partial(
        layer,
        causal_conv1d=lambda x: x.causal_conv1d(taps, bias, tails, table),
        scan=lambda q, *rest: q.scan(*rest, states, table),
    )
    for rows in [*range(30), *range(50, 60)], [30, 60], [*range(31, 50), *range(61, 88)]:
        torch.testing.assert_close(compiled(traced, x[rows], slots=slots[rows]), expected[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction", "count"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod", "sdot", 32),
        ("arm64-apple-darwin", "apple-m1", "", "sdot", 32),
        ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon", "sdot", 0),
        ("x86_64-unknown-linux-gnu", "x86-64", "+avx2,+avxvnni", "vpdpbusd", 16),
        ("x86_64-unknown-linux-gnu", "x86-64", "+avx512f,+avx512bw,+avx512vnni", "vpdpbusd", 8),
    ],
)
def test_the_product_compiles_for_other_processors(bits, triple, cpu, features, instruction, count):
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    module, pointer = ir.Module(), ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(FLOATS, [pointer, pointer]), "product")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_product(bits, Emitter(builder, triple, cpu, features), *function.args))
    machine = llvmlite.binding.Target.from_triple(triple).create_target_machine(cpu, features)
    assert machine.emit_assembly(llvmlite.binding.parse_assembly(str(module))).count(instruction) == count


@pytest.mark.parametrize("features", ["", "avx avx2 fma f16c", "avx avx2 fma f16c avxvnni"], ids=str)
def test_the_kernels_of_other_processors(features):
    present = llvmlite.binding.get_host_cpu_features()
    if platform.machine() not in ("x86_64", "AMD64") or not all(map(present.get, features.split())):
        pytest.skip("this processor cannot run them")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features.split())}
    # Every family runs in INT8. INT4 differs only in the product, and calibrating each family for it is slow.
    chosen = "not processors and not none and (not int4 or biases or moe)"
    tests = [__file__, Path(__file__).parents[1] / "engine/test_engine.py", "-k", chosen]
    tests += [Path(__file__).with_name("test_train_kernels.py")] * features.endswith("f16c")  # which VNNI leaves alone
    result = subprocess.run([sys.executable, "-m", "pytest", *tests], env=os.environ | target, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
