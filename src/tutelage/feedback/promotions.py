"""Promotions and rollbacks. They are written to the workspace, where a running server finds them."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tutelage.console import SILENT, Reporter
from tutelage.errors import UserError
from tutelage.feedback import version_1
from tutelage.feedback.identity import identity, is_model, located
from tutelage.feedback.workspace import Workspace, relocate
from tutelage.formats.files import check_version, is_same, read_json, write_json
from tutelage.formats.hub import Model, Source, locate
from tutelage.formats.private import make_private_folder, private_folder
from tutelage.formats.record import RECORD

State = Literal["loading", "switched", "failed"]

NOTICE_SECONDS, LOAD_SECONDS = 3, 600  # for a server to notice a promotion, and to load its model
_BACKLINKS, _BACKLINKS_VERSION = "workspaces.json", 1  # beside a model: the workspaces that may need it


class Promotion(NamedTuple):
    """A promotion or a rollback. The identities say which models are meant, and the names only help to find them.

    `old` and `new` are names on the Hub, or the absolute paths that the folders had when the workspace was at `root`.
    """

    id: int
    kind: Literal["promote", "rollback"]
    old: str
    new: str
    state: State | None
    reason: str | None
    old_identity: str | None
    new_identity: str | None
    root: str | None

    def __str__(self) -> str:
        if self.state == "switched":
            return f"The server now runs {self.new} in place of {self.old}."
        if self.state == "loading":
            return f"The server is still loading {self.new}, to run in place of {self.old}."
        started = self.old if self.kind == "promote" else self.new
        return (
            f"No server is running {self.old} on this workspace. There, `tutelage serve {started}` will run {self.new}."
        )

    def follows(self, earlier: "Promotion") -> bool:
        if self.old_identity and earlier.new_identity:
            return self.old_identity == earlier.new_identity
        return self.old == earlier.new


class Promotions:
    def __init__(self, workspace: Workspace, reporter: Reporter = SILENT) -> None:
        self._workspace, self._reporter = workspace, reporter
        self._model_move: list[tuple[str, str]] = []  # the old and new path of the model that `in_place_of` got

    def after(self, number: int) -> list[Promotion]:
        return [
            Promotion(*row) for row in self._workspace.read("SELECT * FROM switches WHERE id > ? ORDER BY id", number)
        ]

    def standing(self) -> list[Promotion]:
        """The promotions that have not been rolled back, oldest first."""
        version_1.add_identities(self._workspace)
        stack: list[Promotion] = []
        for promotion in self.after(0):
            if promotion.state != "failed":
                stack = [*stack, promotion] if promotion.kind == "promote" else stack[:-1]
        return stack

    def in_place_of(self, model: Model) -> str:
        """The model that promotions have put in this one's place, or itself."""
        source, standing = locate(model), self.standing()
        if chain := self._chain(source, standing):
            self._model_move = [(chain[0].old, source.name)]
            successor = self.target(chain[-1])
            self._link_back(source.name, successor)
            return successor
        for promotion in standing:
            if source.name in self._places(promotion.old, promotion.root):
                self._reporter.say(
                    f"{source.name} has changed since {promotion.new} was promoted in its place, so it is used itself."
                )
        return source.name

    def replaces(self, promotion: Promotion, source: Source) -> bool:
        return is_model(source, promotion.old, promotion.old_identity, self._workspace)

    def target(self, promotion: Promotion) -> str:
        """The present path of the model that a promotion or a rollback puts in service."""
        places = self._places(promotion.new, promotion.root)
        if found := promotion.root and self.find(promotion.new, promotion.new_identity, promotion.root):
            if found != places[0]:
                self._reporter.say(
                    f"{places[0]} is missing or has changed. {found} has the weights that it had, and is used."
                )
            return found
        lost = "has changed" if located(places[0]) else "is missing"
        if promotion.kind == "rollback":
            raise UserError(f"{places[0]} {lost}. Put back the model that was there.")
        raise UserError(
            f"{places[0]} was promoted in place of {Path(promotion.old).name}, but {lost}. "
            f"Put that model back, or run `tutelage rollback --workspace {self._workspace.folder}`."
        )

    def find(self, name: str, wanted: str | None, root: str | None) -> str | None:
        """A recorded model, in the first of its possible places that holds its weights."""
        for place in self._places(name, root):
            if (source := located(place)) and is_model(source, name, wanted, self._workspace):
                return source.name
        return None

    def promote(self, old: str, new: str) -> Promotion:
        before, after = locate(old), locate(new)
        if chain := self._chain(before, self.standing()):
            raise UserError(f"{chain[-1].new} has replaced {old} since, and {new} has not been compared with it.")
        self._link_back(before.name, after.name)
        identities = [identity(source, self._workspace) for source in (before, after)]
        return self._make("promote", before.name, after.name, *identities)

    def roll_back(self) -> Promotion:
        if not (standing := self.standing()):
            raise UserError(f"{self._workspace.folder} has no promotion to roll back.")
        last = standing[-1]
        old, new = (
            self.find(name, wanted, last.root) or self._places(name, last.root)[0]
            for name, wanted in [(last.new, last.new_identity), (last.old, last.old_identity)]
        )
        return self._make("rollback", old, new, last.new_identity, last.old_identity)

    def report(self, promotion: Promotion, state: State, reason: str | None = None) -> None:
        self._workspace.write("UPDATE switches SET state = ?, reason = ? WHERE id = ?", state, reason, promotion.id)

    def needs(self, folder: Path) -> bool:
        """Whether a standing promotion serves the model in this folder, or could be rolled back to it."""
        source = locate(folder)
        return any(
            is_model(source, name, wanted, self._workspace)
            and is_same(folder, self.find(name, wanted, each.root) or folder)  # not a backup of it
            for each in self.standing()
            for name, wanted in [(each.old, each.old_identity), (each.new, each.new_identity)]
        )

    def _chain(self, source: Source, standing: list[Promotion]) -> list[Promotion]:
        """The promotion that replaced this model, then the one that replaced its successor, and so on."""
        chain: list[Promotion] = []
        for promotion in standing:
            if promotion.follows(chain[-1]) if chain else self.replaces(promotion, source):
                chain.append(promotion)
        return chain

    def _places(self, name: str, root: str | None) -> list[str]:
        """Where a model may be: it moved with the workspace, or with the model that it replaced, or not at all."""
        moves = [(root or "", str(self._workspace.folder)), *self._model_move]
        return [*(relocate(name, before, after) for before, after in moves if before != after), name]

    def _make(self, kind: str, old: str, new: str, *identities: str | None) -> Promotion:
        """Record a promotion or a rollback, and wait for a server to carry it out."""
        columns = "kind, old, new, old_identity, new_identity, root"
        insert = f"INSERT INTO switches ({columns}) VALUES (?, ?, ?, ?, ?, ?) RETURNING *"
        [row] = self._workspace.write(insert, kind, old, new, *identities, str(self._workspace.folder))
        promotion, began = Promotion(*row), time.monotonic()
        while time.monotonic() - began < {None: NOTICE_SECONDS, "loading": LOAD_SECONDS}.get(promotion.state, 0):
            time.sleep(0.1)
            promotion = self.after(promotion.id - 1)[0]
        if promotion.state == "failed":
            raise UserError(f"The server could not load {new}, and still runs {old}: {promotion.reason}")
        return promotion

    def _link_back(self, *models: str) -> None:
        """Record this workspace beside each run's folder, where `check_replaceable` looks."""
        for folder in (Path(model) for model in models if Path(model, RECORD).exists()):
            links, link = _backlinks(folder), [str(self._workspace.folder), str(folder)]
            if link not in links:
                with suppress(UserError):  # where nothing can be written, nothing can be overwritten
                    record = {"format_version": _BACKLINKS_VERSION, "workspaces": [*links, link]}
                    write_json(make_private_folder(folder) / _BACKLINKS, record)


def check_replaceable(folder: Path) -> None:
    """Refuse to replace a model that a workspace serves by a promotion, or could roll back to."""
    folder = folder.resolve()
    if not (folder / "config.json").exists():
        return
    linked = [place for path, was_at in _backlinks(folder) for place in (relocate(path, was_at, folder), path)]
    for workspace in map(Workspace, dict.fromkeys([*linked, *version_1.workspaces_near(folder)])):
        if workspace.is_ours() and Promotions(workspace).needs(folder):
            raise UserError(
                f"{folder} is in service, or kept for a rollback, in the workspace {workspace.folder}. "
                f"Choose another --out, or first run `tutelage rollback --workspace {workspace.folder}`."
            )


def _backlinks(folder: Path) -> list[list[str]]:
    """Pairs of a workspace's path and the path that this model had at the time."""
    record = read_json(path := private_folder(folder) / _BACKLINKS)
    check_version(path, record.get("format_version", 0), _BACKLINKS_VERSION)
    return record.get("workspaces", [])
