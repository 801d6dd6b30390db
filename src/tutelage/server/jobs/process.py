"""The child process that trains. It outlives a server that is killed, and the next server finds it again."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tutelage.server.guard import UPSTREAM_KEY_VARIABLE

NICENESS = 10  # added to the server's own, so that answers come first
STOP_SECONDS = 30  # for the step in progress to end, and its checkpoint to be saved


def start(arguments: list[str], output: Path) -> subprocess.Popen[bytes]:
    """Run `tutelage` in a process group of its own, since Ctrl-C and then `stop` would interrupt its last save."""
    keys = "TUTELAGE_API_KEY", "TUTELAGE_ADMIN_KEY", UPSTREAM_KEY_VARIABLE
    environment = {name: value for name, value in os.environ.items() if name not in keys}
    flags = 0
    if (
        sys.platform == "win32"
    ):  # a venv's python.exe starts the real one at once, too soon to be given a priority later
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.BELOW_NORMAL_PRIORITY_CLASS
    with output.open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tutelage", *arguments],  # -P: import nothing from the working folder
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=environment | {"PYTHONIOENCODING": "utf-8"},
            process_group=0,  # Windows ignores it
            creationflags=flags,
        )
    if sys.platform != "win32":
        with suppress(psutil.Error):
            psutil.Process(child.pid).nice(psutil.Process().nice() + NICENESS)
    return child


def find(pid: int | None, out: Path) -> psutil.Process | None:
    """The process that writes a run's folder, if it is alive. Its pid may since have gone to another program."""
    with suppress(psutil.Error):
        if pid and f"--out={out}" in (process := psutil.Process(pid)).cmdline():
            return process
    return None


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def stop(process: psutil.Process, *, save: bool) -> None:
    """With `save`, it gets time for a checkpoint. Windows cannot ask for one."""
    with suppress(psutil.NoSuchProcess):
        if save:
            process.terminate()
            psutil.wait_procs([process], STOP_SECONDS)
        process.kill()
        psutil.wait_procs([process], STOP_SECONDS)
