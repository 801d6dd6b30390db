"""The workspace of a model that is served without --workspace: a folder of its own in workspaces/."""

import itertools
import os
from pathlib import Path

from filelock import FileLock

from tutelage.console import SILENT, Reporter
from tutelage.errors import UserError
from tutelage.feedback import version_1
from tutelage.feedback.promotions import Promotions
from tutelage.feedback.workspace import Workspace, relocate
from tutelage.formats.files import check_version, read_json, write_json
from tutelage.formats.hub import Source

FORMAT_VERSION = 1
_OWNER = "model.json"


def default_workspace(source: Source, reporter: Reporter = SILENT) -> Workspace:
    """workspaces/sft for the first model named sft, then workspaces/shop-sft for shop/sft.

    It goes by the model's path, so a retrained model keeps its ratings. The name is taken when the server starts,
    or two servers would both choose it before either had a rating.
    """
    home, model = Path("workspaces").resolve(), source.folder.resolve()
    if home.is_relative_to(model) and not home.exists() and os.access(model.parent, os.W_OK):
        home = model.with_name("workspaces")  # `serve .` must not put ratings in a folder that is handed out
    try:
        home.mkdir(exist_ok=True)
        with FileLock(home / ".lock"):
            workspace = _choose(home, source, reporter)
            owner = {"model": source.name, "root": str(workspace.folder), "stamp": source.stamp()}
            write_json(workspace.folder / _OWNER, {"format_version": FORMAT_VERSION} | owner)
            return workspace
    except (OSError, UserError):  # a server that cannot write here can still answer
        return _choose(home, source, reporter)


def _choose(home: Path, source: Source, reporter: Reporter) -> Workspace:
    owned = (file.parent for file in sorted(home.glob(f"*/{_OWNER}")) if _owns(source, file))
    name, longer = Path(source.name).name, f"{Path(source.name).parent.name}-{Path(source.name).name}"
    names = itertools.chain([name, longer], (f"{longer}-{number}" for number in itertools.count(2)))
    free = (home / name for name in names if _is_free(home / name, source, reporter))
    return Workspace(next(itertools.chain(owned, free)))


def _owns(source: Source, file: Path) -> bool:
    owner = read_json(file)
    check_version(file, owner["format_version"], FORMAT_VERSION)
    places = relocate(owner["model"], owner["root"], file.parent), owner["model"]
    renamed = Path(owner["model"]).is_absolute() and not any(Path(place).exists() for place in places)
    return source.name in places or (renamed and owner["stamp"] == source.stamp())


def _is_free(folder: Path, source: Source, reporter: Reporter) -> bool:
    """A workspace of version 1 names no owner, so its promotions or else its ratings have to tell whose it is."""
    if (folder / _OWNER).exists():
        return False
    promotions = Promotions(workspace := Workspace(folder))
    if namesakes := [each for each in promotions.standing() if Path(each.old).name == Path(source.name).name]:
        return any(
            source.name == relocate(each.old, each.root or "", folder)
            or (promotions.replaces(each, source) and (each.root or not Path(each.old).exists()))
            for each in namesakes
        )
    return version_1.ratings_may_be_on(source, workspace, folder / _OWNER, reporter)
