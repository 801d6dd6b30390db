"""Makes a deletion reach the copies of feedback outside the database: `improve`'s reports, and exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock

from tutelage.feedback import version_1
from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.export import lines_of
from tutelage.feedback.promotions import Promotions
from tutelage.feedback.workspace import Workspace, relocate
from tutelage.formats import private
from tutelage.formats.files import atomic_write, remove_all
from tutelage.formats.record import read_record
from tutelage.formats.version_1 import move_rows_out

_REWRITING = Lock()  # or two deletions could each write back the other's rows


def erase_copies(workspace: Workspace, gone: Entry, served: Path) -> None:
    """`gone` is an entry as it was, before it was deleted or lost its correction."""
    with _REWRITING:
        version_1.add_identities(workspace)
        promoted = {each.new: each.root for each in Promotions(workspace).after(0) if each.root}
        for folder in recorded_runs(workspace) | version_1.improve_runs(workspace, promoted, served):
            if read_record(folder).get("last_feedback", -1) >= (gone.id or 0):
                forget_rows(folder)
        _erase_from_exports(workspace, gone)


def forget_rows(out: Path) -> None:
    """Erase the rows that a run's report and samples quote. Its figures stay."""
    move_rows_out(out)
    remove_all(private.private_folder(out), [private.REPORT, private.SAMPLES, private.STEP_SAMPLES])


@contextmanager
def quoting(workspace: Workspace, out: Path, entries: list[Entry]) -> Iterator[None]:
    """Record a run that quotes these entries. If one is deleted while it trains, its report is erased at the end."""
    workspace.write("REPLACE INTO runs VALUES (?, ?)", str(out.resolve()), str(workspace.folder))
    try:
        yield
    finally:
        corrections = {entry.id: entry.correction for entry in Entries(workspace).all()}
        if any(
            entry.id not in corrections or entry.correction not in (None, corrections[entry.id]) for entry in entries
        ):
            forget_rows(out)


def recorded_runs(workspace: Workspace) -> set[Path]:
    """The folders of `improve`'s runs. A copied project has its own, and leaves the original's alone."""
    folders = set()
    for folder, root in workspace.read("SELECT * FROM runs"):
        moved = Path(relocate(folder, root, workspace.folder))
        folders.add(moved if moved.exists() else Path(folder))
    return folders


def _erase_from_exports(workspace: Workspace, gone: Entry) -> None:
    """Remove each line that the entry can have been exported as, under any vote, unless another entry gives it."""
    if paths := list(workspace.folder.rglob("*.jsonl")):
        gone = replace(gone, tie=False)
        lines = lines_of([gone, replace(gone, rating="up", correction=None), replace(gone, rating="down")])
        if gone.rejected:
            lines |= lines_of([replace(gone, answer=gone.rejected, rejected=gone.answer)])
        lines -= lines_of(Entries(workspace).all())
        for path in paths:
            found = path.read_bytes().splitlines(keepends=True)
            if len(kept := [line for line in found if line.rstrip() not in lines]) < len(found):
                with atomic_write(path) as partial:
                    partial.write_bytes(b"".join(kept))
