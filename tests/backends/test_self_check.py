"""The check before a backend's first use. Most tests put a one-line program in the place of the comparison."""

import os
import sys

import numpy as np
import pytest
import torch

import tutelage
from tutelage import ops
from tutelage.backends import choose_device, kernels, self_check
from tutelage.backends.cpu import jit, softmax
from tutelage.backends.cpu.decode.record import Value
from tutelage.backends.cpu.train import autograd as fused
from tutelage.backends.self_check import passes
from tutelage.cli import main
from tutelage.workflows import device_check, doctor

WRONG = "print('it is off by 1'); sys.exit(1)"


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """Nothing has been checked. Gives a function that starts a new launch, whose checks run some code."""

    def launch(code=None):
        if code:
            script = f"import os, sys; open({str(tmp_path / 'runs')!r}, 'a').write('.'); {code}"
            monkeypatch.setattr(self_check, "COMMAND", [sys.executable, "-S", "-c", script])
        passes.cache_clear()
        self_check.failed.clear()

    launch.runs = lambda: len((tmp_path / "runs").read_text())
    monkeypatch.delenv(self_check.SWITCH)
    monkeypatch.setattr(self_check, "compiler_cache", lambda: tmp_path)
    launch()
    yield launch
    launch()


def test_a_first_use_is_checked_and_a_second_launch_is_not(new_machine, monkeypatch, capsys):
    kernels.norm(torch.ones(2, 16), torch.ones(16), None, 0.1, torch.float32)
    assert passes("cpu", "training") and "Checking the training kernels on cpu" in capsys.readouterr().err
    new_machine(WRONG)
    assert passes("cpu", "training") and not capsys.readouterr().err


@pytest.mark.parametrize("change", ["version", "processor", "damage"])
def test_it_is_checked_again_after_a_change(new_machine, monkeypatch, tmp_path, change):
    new_machine("print('fine')")
    assert passes("cpu", "decoding")
    if change == "version":
        monkeypatch.setattr(self_check, "version_of", lambda _: "99")
    elif change == "processor":
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"})
    else:
        next(tmp_path.glob("checks/*.json")).write_text('{"format_ver')
    new_machine(WRONG)
    assert not passes("cpu", "decoding")


@pytest.mark.parametrize(
    ("code", "reason", "runs"),
    [
        (WRONG, "it is off by 1", 1),
        ("os.write(2, b'Illegal instruction'); os._exit(132)", "status 132 (Illegal instruction)", 1),
        ("import time; time.sleep(60)", "did not end", 1),
        ("raise MemoryError", "MemoryError", 2),  # which may be over by the next launch
    ],
)
def test_a_failure_is_explained_at_each_launch(new_machine, monkeypatch, capsys, code, reason, runs):
    monkeypatch.setattr(self_check, "TIMEOUT_SECONDS", 1 if "sleep" in code else 60)
    for _ in range(2):
        new_machine(code)
        assert not passes("cpu", "training") and not passes("cpu", "training")
        said = capsys.readouterr().err
        assert said.count(reason) == 1 and "Plain torch is used instead" in said
    assert new_machine.runs() == runs


def test_without_its_kernels_a_cpu_trains_and_serves_in_plain_torch(new_machine, tiny, colours, tmp_path, monkeypatch):
    logits = np.random.default_rng(0).normal(size=700).astype(np.float32)
    expected = softmax.blockwise_softmax(logits, 4.0, 0.5)
    new_machine(WRONG)
    for kernel in "jit._fan_out", "softmax._sweep", "quantize.quantize_into":
        monkeypatch.setattr(f"tutelage.backends.cpu.{kernel}", lambda *_: pytest.fail("A kernel ran."))
    out = tutelage.sft(colours, model=tiny(), out=tmp_path / "run", steps=1, eval_rows=0, replay=0, device="cpu").out
    for quant, weights in ("auto", "fp32"), ("int8", "int8"):
        llm = tutelage.load(out, quant=quant, device="cpu")
        assert llm.description.startswith(weights)
        llm.chat("Hi", max_tokens=3, temperature=1)
    np.testing.assert_allclose(softmax.blockwise_softmax(logits, 4.0, 0.5), expected, rtol=1e-5)


def test_a_gpu_that_fails_is_left_for_the_cpu(new_machine, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    new_machine(WRONG)
    assert choose_device("auto") == "cpu" and not capsys.readouterr().err  # serving would not have used it
    assert choose_device("auto", to_train=True) == "cpu" and "torch on mps failed" in capsys.readouterr().err
    with pytest.raises(tutelage.UserError, match="has failed its check"):
        choose_device("mps")


def swap_sign_backwards(x, sincos, _, rotate=fused._rotate):
    return rotate(x, sincos, 1)


def forget_the_window(q, k, v, scale, _, attend=Value.attend, **cache):
    return attend(q, k, v, scale, 128, **cache)


@pytest.mark.parametrize(
    ("part", "owner", "name", "wrong"),
    [
        ("training", fused, "_rotate", swap_sign_backwards),
        ("training", fused.Glu, "apply", lambda x, up, _: x * up * torch.nan),
        ("decoding", Value, "attend", forget_the_window),
        ("plain", tutelage.backends.Backend, "activate", lambda _, x, __, up: ops.activate(x, "gelu_tanh", up)),
    ],
)
def test_the_comparison_notices_a_wrong_operation(monkeypatch, part, owner, name, wrong):
    assert device_check.compare("cpu", part).passed
    monkeypatch.setattr(owner, name, wrong)
    assert not device_check.compare("cpu", part).passed


def test_doctor_checks_again_and_reports(new_machine, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "CONFIG", doctor.CONFIG | {"num_hidden_layers": 1, "vocab_size": 512})
    monkeypatch.setattr(doctor, "BACKENDS", {"cpu": doctor.BACKENDS["cpu"]})
    new_machine(WRONG)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    report = capsys.readouterr().out
    assert report.count("FAILED; it is off by 1") == 2 and "decoding one stream in fp32 on cpu" in report
    new_machine("print('fine')")
    main(["doctor"])
    report = capsys.readouterr().out
    assert report.count("ok; fine") == 2 and "decoding one stream in int8 on cpu" in report
    assert f"pool is {jit.thread_pool()}" in report and os.path.expanduser("~") not in report  # noqa: PTH111
