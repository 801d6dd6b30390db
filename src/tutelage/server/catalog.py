"""The API's lasting objects: files, fine-tuning jobs and batches. Each has a folder in the workspace."""

import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tutelage.formats.files import check_version, read_json, remove, write_json, writing
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json

FORMAT_VERSION = 1  # of an object's whole folder
_OBJECT = "object.json"


class Catalog:
    """Objects of one kind, as the API shows them, plus an `internal` field. Several servers may share a catalog."""

    def __init__(self, folder: Path, prefix: str, noun: str) -> None:
        self._folder, self._prefix, self._noun = folder, prefix, noun

    def new(self) -> Json:
        """The start of an object, which exists once it is saved. Ids sort by age."""
        with writing(self._folder):
            self._folder.mkdir(0o700, exist_ok=True)
        now = time.time_ns()
        return {"id": f"{self._prefix}{now:016x}{secrets.token_hex(4)}", "created_at": now // 10**9, "internal": {}}

    def folder_of(self, item: Json) -> Path:
        return self._folder / item["id"]

    def save(self, item: Json) -> None:
        write_json(self.folder_of(item) / _OBJECT, {"format_version": FORMAT_VERSION} | item)

    def get(self, key: str, param: str | None = None) -> Json:
        """`key` comes from a request, so it is never taken as a path unless it has the form of an id."""
        if re.fullmatch(f"{self._prefix}[0-9a-f]{{24}}", key) and (item := _read(self._folder / key / _OBJECT)):
            return item
        raise ApiError(404, f"There is no {self._noun} {key!r}.", param)

    def all(self) -> list[Json]:
        """Oldest first."""
        return list(filter(None, map(_read, sorted(self._folder.glob(f"{self._prefix}*/{_OBJECT}")))))

    @contextmanager
    def edit(self, key: str) -> Iterator[Json]:
        """An object to change. No other thread or process changes it meanwhile."""
        self.get(key)
        with FileLock(self._folder / ".editing"):
            yield (item := self.get(key))
            self.save(item)

    def delete(self, item: Json) -> None:
        remove(self.folder_of(item))

    @contextmanager
    def next_in_queue(self, statuses: Collection[str]) -> Iterator[Json | None]:
        """The oldest object with one of these statuses. None if there is none, or another server works on the queue."""
        lock = FileLock(self._folder / ".working")
        try:
            with suppress(Timeout):
                if self._folder.is_dir():
                    lock.acquire(blocking=False)
            yield next((item for item in self.all() if item["status"] in statuses), None) if lock.is_locked else None
        finally:
            lock.release()


def public(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != "internal"}


def _read(path: Path) -> Json | None:
    with suppress(FileNotFoundError):  # it has just been deleted
        if item := read_json(path):
            check_version(path, item.pop("format_version"), FORMAT_VERSION)
            return item
    return None
