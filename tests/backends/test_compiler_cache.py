import os
import tempfile
from multiprocessing import synchronize

import numba
import pytest
from numba.np.ufunc import parallel

from tutelage.backends.cpu import jit
from tutelage.hardware import compiler_cache

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
find_cache = compiler_cache.__wrapped__


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    """A home that cannot be made. Gives the place of the cache in a temporary folder that all users share."""
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tmp_path.chmod(0o1777)
    return tmp_path / f"tutelage-{os.geteuid()}"


def double(x):
    return 2 * x


def test_the_first_usable_folder_is_taken(homeless, tmp_path, monkeypatch):
    assert find_cache() == homeless
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert find_cache() == tmp_path / "home/.cache/tutelage"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert find_cache() == tmp_path / "chosen/tutelage"


def test_without_a_home_a_kernel_is_compiled_once(homeless, monkeypatch):
    monkeypatch.setattr(jit, "compiler_cache", find_cache)
    first, second = jit.entry()(double), jit.entry()(double)
    assert (first(2), second(2)) == (4, 4)
    assert not first.stats.cache_hits and second.stats.cache_hits
    assert list(homeless.rglob("*.nbc"))


@pytest.mark.parametrize("flaw", ["open to all", "open to a group", "another's", "replaceable"])
def test_code_is_never_loaded_from_where_another_user_can_write(homeless, monkeypatch, flaw):
    monkeypatch.setattr(jit, "compiler_cache", find_cache)
    jit.entry()(double)(2)
    if flaw == "another's":
        other = os.geteuid() + 1
        homeless.rename(homeless.with_name(f"tutelage-{other}"))
        monkeypatch.setattr(os, "geteuid", lambda: other)
    else:
        (homeless.parent if flaw == "replaceable" else homeless).chmod(0o770 if "group" in flaw else 0o777)
    kernel = jit.entry()(double)
    assert kernel(2) == 4 and not kernel.stats.cache_hits and kernel.stats.cache_path is None


def test_starting_the_threads_makes_no_semaphore_for_a_signal_to_leak():
    numba.get_num_threads()  # which starts them
    assert parallel._is_initialized and not isinstance(parallel._backend_init_process_lock, synchronize.SemLock)
