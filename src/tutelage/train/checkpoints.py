"""A trainer's state on disk. A checkpoint is one file, written atomically.

The file does not depend on how the model is sharded, and only rank 0 reads or writes it.
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from tutelage.distributed import world
from tutelage.distributed.state import broadcast, gather_state
from tutelage.formats.files import check_version, remove
from tutelage.formats.tensors import open_tensors, write_one_by_one

FORMAT_VERSION = 1
PATTERN = f"step-{'[0-9]' * 8}.safetensors"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob(PATTERN))

    def save(self, step: int, state: dict[str, Tensor], keep: int) -> None:
        outline, tensors = gather_state(state)
        if not world.is_main_process():
            deque(tensors, maxlen=0)
            return
        path = self.folder / f"step-{step:08}.safetensors"
        write_one_by_one(path, outline, tensors, format_version=str(FORMAT_VERSION))
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for old in self.paths()[:-keep]:
            remove(old)

    def latest(self) -> Iterator[tuple[str, Tensor]]:
        """The newest state, if there is one, a tensor at a time."""
        return broadcast(self._read())

    def _read(self) -> Iterator[tuple[str, Tensor]]:
        for path in self.paths()[-1:]:
            with open_tensors(path, cure="Delete it, and --resume goes on from the one before") as file:
                check_version(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
