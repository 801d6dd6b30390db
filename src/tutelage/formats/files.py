"""Files that survive a crash or a full disk: each is replaced atomically, or is an append-only log."""

import errno
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tutelage.errors import UserError

STAGING = ".tutelage-next"  # inside --out: where a run works while an earlier one is still there
_DISK_FULL = None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # NumPy's error has no errno
# Windows refuses to replace, rename or delete what another process has open, as a server that follows a run or a virus
# scanner does for a moment. These are the seconds to wait before each further try.
RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()


def _patiently[T](operation: Callable[[], T]) -> T:
    for seconds in RETRY_SECONDS:
        with suppress(PermissionError):
            return operation()
        time.sleep(seconds)
    return operation()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a path's folder, and explains a failure to write there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cure = "the disk has room" if error.errno in _DISK_FULL else "its folder can be written"
        raise UserError(f"Could not write {path}: {error.strerror or error}. Check that {cure}.") from None


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place of `path` once it is safely on the disk."""
    partial = _partial(path)
    with writing(path):
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            _patiently(lambda: partial.replace(path))
        finally:
            partial.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that a crash never leaves half of it."""
    with writing(path):
        shutil.rmtree(_partial(path), ignore_errors=True)  # from a removal that was killed
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(_patiently(lambda: path.rename(_partial(path))))
        else:
            _patiently(lambda: path.unlink(missing_ok=True))


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match glob patterns, in the patterns' order."""
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def remove_partial(folder: Path, patterns: Iterable[str]) -> None:
    """Delete what a killed process left while it wrote these files with `atomic_write`."""
    for path in matching(folder, [str(_partial(Path(pattern))) for pattern in patterns]):
        remove(path)


def remove_all(folder: Path, patterns: Sequence[str]) -> None:
    """Delete the matching files, and the subfolders that this leaves empty."""
    remove_partial(folder, patterns)
    for path in matching(folder, patterns):
        remove(path)
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def link(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where the file system cannot."""
    with atomic_write(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def locked(path: Path, lock: Path, *, keep: bool = True) -> Iterator[None]:
    """Keeps other runs from writing a path. The system frees the lock when its process dies."""
    with writing(lock):
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is writing {path}. Wait for it, or choose another --out.") from None
    try:
        with held:
            yield
    finally:
        if not keep:
            with suppress(PermissionError):  # on Windows, the next run has it open already
                lock.unlink(missing_ok=True)


def is_same(path: Path, other: str | Path) -> bool:
    """On macOS and Windows, names that differ in case may be one file."""
    other = Path(other).expanduser()
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


def check_free(path: Path, overwrite: bool, data: Sequence[str | Path] = ()) -> None:
    """Check that an output file may be written, before the work that fills it starts."""
    if any(is_same(path, file) for file in data):
        raise UserError("--out is one of the data files. Choose another name.")
    with writing(path):
        if path.is_dir():
            raise UserError(f"{path} already exists. Choose another name.")
        if path.exists() and not overwrite:
            raise UserError(f"{path} already exists. Choose another name, or add --overwrite.")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        return json.loads(_patiently(path.read_bytes)) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def read_log(path: Path) -> list[Any]:
    """The values in a file of JSON lines. A last line that a crash cut short is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def write_log(path: Path, values: Iterable[Any]) -> None:
    write_text(path, "".join(f"{json.dumps(value)}\n" for value in values))


def add_to_log(path: Path, value: Any) -> None:
    with writing(path), path.open("ab") as file:
        file.write(f"{json.dumps(value)}\n".encode())


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise UserError(f"{path} has format version {found}, from a newer Tutelage. Upgrade to open it.")
