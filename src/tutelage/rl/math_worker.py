"""Compares expressions with math-verify, in a child process that runs this file.

A model can write an expression, such as 9^9^9^9, that SymPy never finishes. math-verify's own timeouts use SIGALRM,
which works only on Unix's main thread. faulthandler's watchdog works everywhere, but it ends the whole process.
"""

import atexit
import faulthandler
import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

TIMEOUT = 5.0  # seconds for one comparison, as in math-verify

_lock = threading.Lock()
_workers: list["subprocess.Popen[str]"] = []  # the one that is running, if any


@lru_cache(maxsize=4096)
def equivalent(answer: str, reference: str) -> bool:
    """Whether two LaTeX expressions are equal. A comparison that times out is False."""
    with _lock:
        if not _workers or _workers[0].poll() is not None:
            _start()
        try:
            equal = _ask(answer, reference, TIMEOUT)
        except BaseException:  # after Ctrl-C, the next comparison would read this one's result
            _stop()
            raise
        if equal is None:
            _stop()
        return bool(equal)


def _start() -> None:
    _stop()
    command = [sys.executable, "-P", "-W", "ignore", __file__]  # -P keeps this folder's modules off the path
    pipe = subprocess.PIPE
    _workers.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True))
    if not _ask(r"\frac{1}{2}", "0.5", 60):  # also warms the parser up
        _stop()
        raise RuntimeError("math-verify does not run. Reinstall it with `pip install --force-reinstall math-verify`.")


def _ask(answer: str, reference: str, timeout: float) -> bool | None:
    """None if the worker ended without answering."""
    requests, results = _workers[0].stdin, _workers[0].stdout
    assert requests and results
    print(json.dumps([answer, reference, timeout]), file=requests, flush=True)
    return {"True": True, "False": False}.get(results.readline().strip())


@atexit.register
def _stop() -> None:
    while _workers:
        with suppress(OSError), _workers.pop() as worker:
            worker.kill()


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()
    latex_only = [LatexExtractionConfig()]  # the plain-text parser passes its input to eval()
    for line in sys.stdin:
        *texts, timeout = json.loads(line)
        faulthandler.dump_traceback_later(timeout, exit=True)
        answer, reference = (parse(rf"$\boxed{{{text}}}$", latex_only, parsing_timeout=None) for text in texts)
        equal = verify(reference, answer, timeout_seconds=None)
        faulthandler.cancel_dump_traceback_later()
        print(equal, flush=True)


if __name__ == "__main__":
    _serve()
