"""Opens workspaces of format version 1, which recorded models only by path, and neither runs nor an owner."""

import hashlib
from contextlib import suppress
from pathlib import Path

from tutelage.console import Reporter
from tutelage.data.rows import Row
from tutelage.errors import UserError
from tutelage.feedback.identity import identity, located
from tutelage.feedback.workspace import DATABASE, Workspace, relocate
from tutelage.formats.hub import Source
from tutelage.formats.record import read_record


def add_identities(workspace: Workspace) -> None:
    """Complete each promotion from its new model's run.json. One whose model is not found stays as it is."""
    unmigrated = "SELECT id, old, new FROM switches WHERE root IS NULL AND kind = 'promote'"
    for number, old, new in workspace.read(unmigrated):
        folder, root = _find_run(new, workspace.folder)
        if (source := located(str(folder))) and (start := read_record(folder).get("models", {}).get(old)):
            update = "UPDATE switches SET old_identity = ?, new_identity = ?, root = ? WHERE id = ?"
            workspace.write(update, start, identity(source, workspace), root, number)


def improve_runs(workspace: Workspace, promoted: dict[str, str], served: Path) -> set[Path]:
    """The runs beside known models that learned from this workspace. `promoted` maps each model to its `root`."""
    roots = {str(workspace.folder), *promoted.values()}
    models = [served, *(Path(relocate(model, root, workspace.folder)) for model, root in promoted.items())]
    parents = {Path.cwd(), Path.cwd() / "runs", *(model.parent for model in models)}
    return {folder for parent in parents for folder in parent.glob("*/") if _workspace_of(folder) in roots}


def workspaces_near(model: Path) -> list[str]:
    """The workspaces that a neighbour's run.json names, and those in the usual places."""
    databases = [*Path.cwd().glob(f"*/{DATABASE}")]
    databases += [path for parent in (Path.cwd(), *model.parents) for path in parent.glob(f"workspaces/*/{DATABASE}")]
    return [*filter(None, map(_workspace_of, model.parent.glob("*/"))), *(str(path.parent) for path in databases)]


def ratings_may_be_on(source: Source, workspace: Workspace, owner_file: Path, reporter: Reporter) -> bool:
    """False if they are on another model of this name: one on the Hub, or the only one that existed at the time."""
    name = Path(source.name).name
    last_rated = dict(map(tuple, workspace.read("SELECT model, max(created) FROM feedback GROUP BY model")))
    if source.short_name not in last_rated:  # a model on the Hub is recorded with its owner's name
        return not any(Path(model).name == name for model in last_rated)
    configs = (config for depth in range(3) for config in Path().glob(f"{'*/' * depth}{name}/config.json"))
    if source.revision or not (others := [c for c in configs if c.parent.resolve() != source.folder.resolve()]):
        return True
    own_time, *other_times = (int(config.stat().st_mtime) for config in (source.file("config.json"), *others))
    if min(other_times) <= last_rated[name] < own_time:
        return False
    reporter.say(
        f"{workspace.folder} does not record which model named {name} its ratings are on, and now belongs to "
        f"{source.name}. If they are on {others[0].parent}, delete {owner_file} and serve that model first."
    )
    return True


def matches_digest(recorded: str, rows: list[Row]) -> bool:
    """Version 1 hashed the rows' repr. A set of two has no fixed order there, so such a digest cannot be checked."""
    if recorded.startswith("sha256:"):
        return False
    names = "place", "messages", "tools", "text", "record", "ranked", "label", "expected", "unfinished"
    reprs = (", ".join(f"{name}={getattr(row, name)!r}" for name in names) for row in rows)
    text = f"[{', '.join(f'Row({each})' for each in reprs)}]"
    return recorded == hashlib.sha256(text.encode()).hexdigest() or any(len(row.unfinished) > 1 for row in rows)


def _find_run(path: str, here: Path) -> tuple[Path, str]:
    """Where a run is that may have moved with its workspace, and where the workspace was before."""
    parts = Path(path).parts
    for guess in (parent.joinpath(*parts[cut:]) for parent in (here, *here.parents) for cut in range(1, len(parts))):
        if (was_at := _workspace_of(guess)) and relocate(path, was_at, here) == str(guess):
            return guess, was_at
    return Path(path), str(here)


def _workspace_of(folder: Path) -> str | None:
    """If `improve` wrote this folder, where its workspace was then."""
    with suppress(UserError, OSError):  # the folder may be anyone's
        if (run := read_record(folder)).get("stage") == "improve":
            return str(Path(next(iter(run["data"]))).parent)
    return None
