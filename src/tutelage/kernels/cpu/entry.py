"""Kernels that Python calls. Each is compiled once, and then loaded from Numba's cache on the disk.

That cache watches only a function's own file, but its key includes what the function closes over. So each is defined
inside a function that is given `SOURCES`, and mentions it.
"""

import hashlib
from pathlib import Path

_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in _FILES)).hexdigest()
