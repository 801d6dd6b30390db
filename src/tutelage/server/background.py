"""A thread for work that no client is waiting on."""

import logging
import threading
from abc import ABC, abstractmethod

IDLE_SECONDS = 10  # between looks for work that another server on the workspace has left

_log = logging.getLogger("uvicorn.error")


class Background(ABC):
    """Runs from `__enter__` to `__exit__`. Its work is on the disk, so the next server goes on where it stops."""

    def __init__(self) -> None:
        self.closing, self._woken = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    @abstractmethod
    def work(self) -> bool:
        """Do one piece of work, and return soon once `closing` is set. False if there was none."""

    def wake(self) -> None:
        self._woken.set()

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while not self.closing.is_set():
            try:
                if self.work():
                    continue
            except Exception:  # such as a full disk, which may have room later
                _log.exception("%s failed", self._thread.name)
            self._woken.wait(IDLE_SECONDS)
            self._woken.clear()
