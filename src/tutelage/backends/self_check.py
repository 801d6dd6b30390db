"""Checks a part of a backend against the oracle before its first use on a machine, and remembers the outcome.

The comparison is `workflows/device_check.py`. It runs in a child process, because a kernel that is wrong for a machine
may crash or hang. The kernels that the child compiles are cached, so this process does not compile them again.
"""

import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from filelock import FileLock

from tutelage.console import Terminal
from tutelage.hardware import compiler_cache

type Part = Literal["plain", "training", "decoding"]  # torch's own operations on a device, or one set of our kernels

FORMAT_VERSION = 1
SWITCH = "TUTELAGE_SELF_CHECK"  # "off" trusts every backend
TIMEOUT_SECONDS = 900  # a slow machine compiles for minutes
COMMAND = [sys.executable, "-P", "-m", "tutelage.workflows.device_check"]  # -P: import nothing from the working folder
_STOPPED = {-signal.SIGINT, -signal.SIGTERM, -9}  # from outside; Linux sends the last when memory runs out

failed: set[str] = set()  # the devices on which this process has given up a part


class Outcome(NamedTuple):
    passed: bool
    detail: str


def title(device: str, part: Part) -> str:
    return f"torch on {device}" if part == "plain" else f"the {part} kernels on {device}"


@cache
def passes(device: str, part: Part) -> bool:
    """Whether to use this part. The notes go straight to standard error, since kernels are called with no reporter."""
    if os.environ.get(SWITCH) == "off":
        return True
    path, say = _record(device, part), Terminal().say
    if not (outcome := _recall(path)):
        with _alone(path):
            if not (outcome := _recall(path)):  # another rank may have been first
                say(f"Checking {title(device, part)}. This is done once, and may take a minute.")
                outcome = check(device, part)
    if not outcome.passed:
        failed.add(device)
        instead = "That device is left unused." if part == "plain" else "Plain torch is used instead, which is slower."
        say(
            f"The check of {title(device, part)} failed: {outcome.detail}. {instead} "
            "`tutelage doctor` checks again, and prints what a bug report needs."
        )
    return outcome.passed


def check(device: str, part: Part) -> Outcome:
    """Run the check now. Its outcome is remembered, unless it was stopped or lacked memory."""
    environment = os.environ | {SWITCH: "off", "PYTHONIOENCODING": "utf-8"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # the code that this process runs
    try:
        child = subprocess.run(
            [*COMMAND, device, part],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=TIMEOUT_SECONDS,
            process_group=0,  # a run defers Ctrl-C until its step is saved, and this may be part of that step
        )
    except OSError as error:
        return Outcome(False, f"it could not start ({error})")
    except subprocess.TimeoutExpired:
        outcome = Outcome(False, f"it did not end in {TIMEOUT_SECONDS} seconds")
    else:
        last_error = _last_line(child.stderr)
        detail = _last_line(child.stdout) or f"it ended with status {child.returncode} ({last_error or 'no message'})"
        outcome = Outcome(child.returncode == 0, detail)
        passing_trouble = "KeyboardInterrupt", "MemoryError", "out of memory", "allocate memory"
        if child.returncode in _STOPPED or (child.returncode and any(map(child.stderr.__contains__, passing_trouble))):
            return outcome
    if path := _record(device, part):
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps({"format_version": FORMAT_VERSION} | outcome._asdict()), "utf-8")
    return outcome


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _record(device: str, part: Part) -> Path | None:
    """The file of an outcome. Its name changes with the hardware, the system, the versions and the backends' code."""
    if not (folder := compiler_cache()):
        return None
    module = torch.get_device_module(device)
    facts = [
        module.get_device_name() if hasattr(module, "get_device_name") else "",
        sorted(torch.cpu.get_capabilities().items()),
        (platform.system(), platform.release(), sys.version, torch.__version__),
        [version_of(package) for package in ("tutelage", "numba", "llvmlite", "triton")],
        [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "THREADING_LAYER")],
    ]
    sources = map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))
    digest = hashlib.sha256(b"".join([repr(facts).encode(), *sources])).hexdigest()[:16]
    return folder / "checks" / f"{device}-{part}-{digest}.json"


def _recall(path: Path | None) -> Outcome | None:
    """A file that is cut short, or has another version, counts as none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if path and (stored := json.loads(path.read_bytes()))["format_version"] == FORMAT_VERSION:
            return Outcome(stored["passed"], stored["detail"])
    return None


@contextmanager
def _alone(path: Path | None) -> Iterator[None]:
    """Processes that start together take turns, so that only the first one checks."""
    with ExitStack() as stack:
        if path:
            with suppress(OSError):
                stack.enter_context(FileLock(path.with_suffix(".lock")))
        yield
