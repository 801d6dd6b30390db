"""The workspace of a model that is served without --workspace: a folder of its own in workspaces/."""

import itertools
from pathlib import Path

from filelock import FileLock

from tutelage.console import SILENT, Reporter
from tutelage.errors import UserError
from tutelage.feedback.identity import stamp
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
    home = Path("workspaces").resolve()
    try:
        home.mkdir(exist_ok=True)
        with FileLock(home / ".lock"):
            workspace = _choose(home, source, reporter)
            owner = {"model": source.name, "root": str(workspace.folder), "stamp": stamp(source)}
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
    return source.name in places or (renamed and owner["stamp"] == stamp(source))


def _is_free(folder: Path, source: Source, reporter: Reporter) -> bool:
    """Version 1 recorded no owner, so its workspace is free for a model unless something shows that it is another's."""
    if (folder / _OWNER).exists():
        return False
    workspace, name = Workspace(folder), Path(source.name).name
    switches = Promotions(workspace)
    if promotions := [switch for switch in switches.standing() if Path(switch.old).name == name]:
        return any(
            source.name == relocate(switch.old, switch.root or "", folder)
            or (switches.replaces(switch, source) and (switch.root or not Path(switch.old).exists()))
            for switch in promotions
        )
    rated = dict(map(tuple, workspace.read("SELECT model, max(created) FROM feedback GROUP BY model")))
    if source.short_name not in rated:  # a model on the Hub is recorded with its owner's name
        return not any(Path(model).name == name for model in rated)
    configs = (
        [] if source.revision else [c for depth in range(3) for c in Path().glob(f"{'*/' * depth}{name}/config.json")]
    )
    if namesakes := [config for config in configs if config.parent.resolve() != source.folder.resolve()]:
        if min(map(_written, namesakes)) <= rated[name] < _written(source.file("config.json")):
            return False
        reporter.say(
            f"{folder} does not record which model named {name} its ratings are on, and now belongs to {source.name}. "
            f"If they are on {namesakes[0].parent}, delete {folder / _OWNER} and serve that model first."
        )
    return True


def _written(path: Path) -> int:
    return int(path.stat().st_mtime)
