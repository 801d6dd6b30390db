"""The processes of a job. All of them run the same recipe on the same rows, and share out only the heavy work.

So they reach every decision without communicating, and only the leader, rank 0, writes. All of this also works in a
single process.
"""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tutelage.errors import UserError


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def is_main_process() -> bool:
    return rank() == 0


def all_gather[T](value: T, group: Any = None) -> list[T]:
    """Every rank's value, in order."""
    values = [value] * (dist.get_world_size(group) if size() > 1 else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def from_leader[T](make: Callable[[], T]) -> T:
    """What the leader alone computes, however long it takes."""
    if size() == 1:
        return make()
    patient: Any = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    box: list[Any] = [make() if is_main_process() else None]
    dist.broadcast_object_list(box, 0, patient)
    dist.destroy_process_group(patient)
    return box[0]


def prepared[T](folder: Path, make: Callable[[], T]) -> T:
    """For a `make` that writes files in `folder` unless they are there: the leader writes them, and all read them."""
    made: list[T] = []
    from_leader(lambda: made.append(make()))
    if not (made or folder.exists()):
        raise UserError(f"Rank {rank()} cannot see {folder}. This stage needs an --out that all machines share.")
    return made[0] if made else make()
