"""Makes a deletion reach the copies of feedback outside the database: `improve`'s reports, and exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock

from tutelage.feedback.entries import Entries, Entry
from tutelage.feedback.export import lines_of
from tutelage.feedback.promotions import Promotions
from tutelage.feedback.workspace import Workspace, relocate, workspace_of
from tutelage.formats.files import atomic_write, read_json
from tutelage.formats.private import forget_rows

_REWRITING = Lock()  # or two deletions could each write back the other's rows


def erase_copies(workspace: Workspace, gone: Entry, served: Path) -> None:
    """`gone` is an entry as it was, before it was deleted or lost its correction."""
    with _REWRITING:
        for folder in recorded_runs(workspace) | set(_unrecorded_runs(workspace, served)):
            if read_json(folder / "run.json").get("last_feedback", -1) >= (gone.id or 0):
                forget_rows(folder)
        _erase_from_exports(workspace, gone)


@contextmanager
def quoting(workspace: Workspace, out: Path, entries: list[Entry]) -> Iterator[None]:
    """For a run whose report will quote these entries, any of which may be deleted before it is written."""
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


def _unrecorded_runs(workspace: Workspace, served: Path) -> Iterator[Path]:
    """Version 1 recorded no runs. They are looked for beside the models, by the workspace that run.json names."""
    switches = Promotions(workspace)
    known = [(switch.new, switch.root) for switch in (*switches.standing(), *switches.after(0)) if switch.root]
    roots = {str(workspace.folder), *(root for _, root in known)}
    models = [Path(relocate(new, root, workspace.folder)) for new, root in known]
    for parent in {Path.cwd(), Path.cwd() / "runs", served.parent, *(model.parent for model in models)}:
        yield from (folder for folder in parent.glob("*/") if workspace_of(folder) in roots)


def _erase_from_exports(workspace: Workspace, gone: Entry) -> None:
    """Only the lines that an export wrote for this entry go, under either rating, unless another entry gives them."""
    if paths := list(workspace.folder.rglob("*.jsonl")):
        lines = lines_of([gone, replace(gone, rating="up", correction=None), replace(gone, rating="down")])
        if gone.rejected:
            lines |= lines_of([replace(gone, answer=gone.rejected, rejected=gone.answer)])
        lines -= lines_of(Entries(workspace).all())
        for path in paths:
            found = path.read_bytes().splitlines(keepends=True)
            if len(kept := [line for line in found if line.rstrip() not in lines]) < len(found):
                with atomic_write(path) as partial:
                    partial.write_bytes(b"".join(kept))
