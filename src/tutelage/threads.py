"""How OpenMP's threads wait. Its runtime reads that once, as torch loads it, so this module imports no library."""

import os

# By default a thread spins for milliseconds at the end of each operation. Beside a busy process, two of our threads
# often share a core, and the one that spins then keeps out the one that it waits for, thousands of times in a step.
# Where Numba has threads of its own, torch's would likewise spin on the cores that those need.
SHORT_SPIN = {
    "GOMP_SPINCOUNT": "1000",  # GNU's runtime: some tens of microseconds
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's, which count in milliseconds
}


def shorten_spinning() -> None:
    """Settings that the user has made are kept."""
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in SHORT_SPIN.items():
            os.environ.setdefault(name, value)
