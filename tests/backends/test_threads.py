"""Thread pools are set up once in a process, so these tests start their own."""

import os
import subprocess
import sys

import pytest

from tutelage.threads import SHORT_SPIN, shorten_spinning

# Numba and torch are loaded for the real system. Only our choice of a pool sees another.
AS_ON_A_MAC = """
import sys, tutelage, numba, torch
import tutelage.backends
system, sys.platform = sys.platform, "darwin"
from tutelage.backends.cpu import jit
sys.platform = system
from tutelage.workflows.device_check import compare
torch.set_num_threads(3)
passed = [compare("cpu", part).passed for part in ("training", "decoding")]
print(jit.thread_pool(), *passed, len(jit._fan_out.signatures))
"""
# OpenMP starts with two cores, or it would know that they are too few. Then both threads get the same one.
ON_ONE_CORE = """
import os, time, tutelage, torch
torch.set_num_threads(2)
x, core = torch.ones(2**17).add_(1), min(os.sched_getaffinity(0))
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), {core})
start = time.process_time()
for _ in range(100):
    x.add_(1)
print((time.process_time() - start) / 100)
"""


def output_of(script, **settings):
    usual = {name: value for name, value in os.environ.items() if name not in (*SHORT_SPIN, "NUMBA_THREADING_LAYER")}
    return subprocess.check_output([sys.executable, "-c", script], env=usual | settings, text=True).split()


def test_outside_linux_all_kernels_run_on_numbas_own_pool():
    assert output_of(AS_ON_A_MAC, NUMBA_NUM_THREADS="3") == ["workqueue", "True", "True", "2"]


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores")
def test_a_thread_does_not_spin_on_the_core_that_its_partner_needs():
    [cpu_seconds] = output_of(ON_ONE_CORE)
    assert float(cpu_seconds) < 1e-3  # by default, each operation takes two whole time slices


@pytest.mark.parametrize("own", [{"OMP_WAIT_POLICY": "active"}, dict.fromkeys(SHORT_SPIN, "7")])
def test_a_users_way_of_waiting_is_kept(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    shorten_spinning()
    assert os.environ == own
