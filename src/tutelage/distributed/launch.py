"""Runs a stage on several processes: those that `torchrun` has started, or else `torch.multiprocessing`'s.

Torch's elastic launcher wraps the same call, but replaces the caller's SIGINT and SIGTERM handlers for good. It also
logs a traceback for a dead rank, and ends the other ranks before they can report the cause.
"""

import atexit
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as processes

from tutelage.backends import BACKENDS, choose_device
from tutelage.console import SILENT, Reporter, count
from tutelage.distributed import world
from tutelage.errors import UserError
from tutelage.options import FitOptions

type Command[T] = Callable[[Any, Any, Reporter], T]

_STORE = "TUTELAGE_STORE"  # the rendezvous of ranks that we start: a file, so that no port is opened
_RESUME = "Run the same command with --resume to go on from the last checkpoint."


def on_ranks[T](stage: Command[T]) -> Command[T]:
    """Gives a stage the processes that its options ask for."""

    @wraps(stage)
    def launched(data: Any, options: Any, reporter: Reporter) -> T:
        if (given := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            return _as_a_rank(stage, data, options, reporter, given)
        ranks = _ranks(options)
        return _spawned(launched, data, options, reporter, ranks) if ranks > 1 else stage(data, options, reporter)

    return launched


def _ranks(options: FitOptions) -> int:
    ranks = (options.dp or 1) * options.tp * options.pp
    if options.zero and (options.dp or 1) == 1:
        raise UserError("--zero shares memory between replicas. Add --dp, or leave it out.")
    if ranks > 1 and ranks > (most := BACKENDS[choose_device(options.device)].max_ranks() or ranks):
        raise UserError(f"That is {ranks} ranks, for {count(most, 'GPU')}. Ask for fewer, or use torchrun.")
    return ranks


def _as_a_rank[T](stage: Command[T], data: Any, options: FitOptions, reporter: Reporter, ranks: int) -> T:
    """Data parallelism takes the ranks that the other kinds leave."""
    replicas, spare = divmod(ranks, options.tp * options.pp)
    if spare or options.dp not in (None, replicas):
        raise UserError(f"torchrun started {ranks} processes, which is not --dp times --tp times --pp.")
    if not dist.is_initialized():
        backend = BACKENDS[choose_device(options.device)]
        backend.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        meeting = {"init_method": os.environ.get(_STORE), "rank": int(os.environ["RANK"]), "world_size": ranks}
        dist.init_process_group(backend.process_group, **meeting)  # type: ignore[arg-type]
        atexit.register(dist.destroy_process_group)
    try:
        return stage(data, replace(options, dp=replicas), reporter if world.is_main_process() else SILENT)
    except RuntimeError as error:
        causes = error, error.__cause__
        if not any(isinstance(cause, dist.DistError) or "gloo" in str(cause).lower() for cause in causes):
            raise
        lost = f"Rank {world.rank()} lost touch with another, which has died or is cut off."
        raise Stranded(f"{lost} {_RESUME}") from None


class Stranded(UserError):
    """Another rank failed first."""


def _spawned[T](stage: Command[T], data: Any, options: FitOptions, reporter: Reporter, ranks: int) -> T:
    try:
        job = pickle.dumps((stage, data, options, reporter))
    except (pickle.PicklingError, AttributeError, TypeError):
        raise UserError("Other processes cannot import this reward function. Give it as file.py:function.") from None
    with tempfile.TemporaryDirectory() as name:
        folder, threads = Path(name), max(1, torch.get_num_threads() // ranks)
        children = processes.start_processes(_work, (job, ranks, folder, threads), ranks, join=False)
        died: Exception | None = None
        try:
            while not _ended(children):
                pass
        except processes.ProcessExitedException as failure:
            died = UserError(f"Rank {failure.error_index} was ended by {failure.signal_name or 'an error'}. {_RESUME}")
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    if errors := [outcome for outcome in (*outcomes, died) if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, Stranded))  # the root cause, not a lost connection
    return outcomes[0]


def _ended(children: Any) -> bool:
    with suppress(KeyboardInterrupt):  # the ranks got the signal too, and are saving
        return children.join(grace_period=5)
    return False


def _work(rank: int, job: bytes, ranks: int, folder: Path, threads: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ[_STORE] = (folder / "store").as_uri()
    if sys.platform != "win32":  # no other machine needs to reach these ranks
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(threads)
    stage, data, options, reporter = pickle.loads(job)
    try:
        outcome = stage(data, options, reporter)
    except (UserError, KeyboardInterrupt) as error:
        outcome = error
    (folder / f"outcome-{rank:04}").write_bytes(pickle.dumps(outcome))
    if isinstance(outcome, UserError):
        sys.exit(1)  # which ends the others
