"""Compiles the kernels that Python calls, and keeps their machine code on the disk for the next process."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import InTreeCacheLocator

from tutelage.hardware import compiler_cache

# Numba notices a change only in an entry's own file, so each version of all the sources gets a folder of its own.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
_VERSION = hashlib.sha256(numba.__version__.encode() + _SOURCES).hexdigest()[:16]


class Locator(InTreeCacheLocator):
    def get_cache_path(self) -> str:
        return f"{compiler_cache()}/numba-{_VERSION}"


def entry(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached where that is safe. Elsewhere, each process compiles for itself."""

    def decorate(function: Callable[..., Any]) -> Any:
        usual, numba.config.CACHE_LOCATOR_CLASSES = numba.config.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
        try:
            return numba.njit(cache=compiler_cache() is not None, **options)(function)
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = usual  # the program that imports us may use Numba too

    return decorate
