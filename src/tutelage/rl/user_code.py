"""Loads and runs the user's own Python: tools and reward functions, plain or async."""

import asyncio
import runpy
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

from tutelage.errors import UserError


def run_file(path: Path, flag: str) -> dict[str, Any]:
    """The names that a file defines or imports. Those that it defines have its stem as their `__module__`."""
    if not path.is_file():
        raise UserError(f"{flag}: there is no file {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(folder)
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:  # the user's program may fail in any way
        raise UserError(f"{flag}: {path} raised {described(error)}.") from error


def described(error: BaseException) -> str:
    """An exception, with the line of the user's code that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    is_ours = isinstance(error, SyntaxError) or not frames or Path(frames[-1].filename).parent == Path(__file__).parent
    place = "" if is_ours else f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return f"{type(error).__name__} ({error}){place}"


def in_thread[T](function: Callable[[], T]) -> Future[T]:
    """Start a function on a daemon thread. An executor would keep the program from ending while a call hangs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_loop[T](awaitable: Awaitable[T]) -> Future[T]:
    """Start an awaitable. Cancelling the future cancels it."""

    async def run() -> T:
        try:
            return await awaitable
        except SystemExit as error:  # which would stop the loop for everyone
            raise RuntimeError(f"it called exit({error.code!r})") from error

    with _STARTING:
        return asyncio.run_coroutine_threadsafe(run(), _loop())


_STARTING = threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since an async client that the user keeps between calls is bound to its first loop."""
    in_thread((loop := asyncio.new_event_loop()).run_forever)
    return loop
