"""Promotions and rollbacks. They are written to the workspace, where a running server finds them."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tutelage.console import SILENT, Reporter
from tutelage.errors import UserError
from tutelage.feedback.identity import identity, is_model
from tutelage.feedback.workspace import DATABASE, Workspace, relocate, workspace_of
from tutelage.formats.files import check_version, is_same, read_json, write_json
from tutelage.formats.hub import Model, Source, locate
from tutelage.formats.private import make_private_folder, private_folder

State = Literal["loading", "switched", "failed"]

NOTICE_SECONDS, LOAD_SECONDS = 3, 600  # for a server to notice a switch, and to load its model
_BACKLINKS, _BACKLINKS_VERSION = "workspaces.json", 1  # beside a model: the workspaces that may need it


class Switch(NamedTuple):
    """`old` and `new` are names on the Hub, or the folders' absolute paths while the workspace was at `root`.

    The identities say which models are meant. The paths only help to find them.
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

    def follows(self, earlier: "Switch") -> bool:
        if self.old_identity and earlier.new_identity:
            return self.old_identity == earlier.new_identity
        return self.old == earlier.new


class Promotions:
    def __init__(self, workspace: Workspace, reporter: Reporter = SILENT) -> None:
        self._workspace, self._reporter = workspace, reporter
        self._model_move: list[tuple[str, str]] = []  # from and to, for the model that `in_place_of` was given

    def after(self, number: int) -> list[Switch]:
        return [Switch(*row) for row in self._workspace.read("SELECT * FROM switches WHERE id > ? ORDER BY id", number)]

    def standing(self) -> list[Switch]:
        """The promotions that have not been rolled back, oldest first."""
        stack: list[Switch] = []
        for switch in self.after(0):
            if switch.state != "failed":
                stack = [*stack, switch] if switch.kind == "promote" else stack[:-1]
        return [switch if switch.root else self._with_identities(switch) for switch in stack]

    def in_place_of(self, model: Model) -> str:
        """The model that promotions have put in this one's place, or itself."""
        source, standing = locate(model), self.standing()
        if chain := self._chain(source, standing):
            self._model_move = [(chain[0].old, source.name)]
            successor = self.target(chain[-1])
            self._link_back(source.name, successor)
            return successor
        for switch in standing:
            if source.name in self._places(switch.old, switch.root):
                self._reporter.say(
                    f"{source.name} has changed since {switch.new} was promoted in its place, so it is used itself."
                )
        return source.name

    def replaces(self, switch: Switch, source: Source) -> bool:
        return is_model(source, switch.old, switch.old_identity, self._workspace)

    def target(self, switch: Switch) -> str:
        """Where the model is that a switch puts in service."""
        places = self._places(switch.new, switch.root)
        if found := switch.root and self.find(switch.new, switch.new_identity, switch.root):
            if found != places[0]:
                self._reporter.say(
                    f"{places[0]} is missing or has changed. {found} has the weights that it had, and is used."
                )
            return found
        lost = "has changed" if _located(places[0]) else "is missing"
        if switch.kind == "rollback":
            raise UserError(f"{places[0]} {lost}. Put back the model that was there.")
        raise UserError(
            f"{places[0]} was promoted in place of {Path(switch.old).name}, but {lost}. "
            f"Put that model back, or run `tutelage rollback --workspace {self._workspace.folder}`."
        )

    def find(self, name: str, wanted: str | None, root: str | None) -> str | None:
        """A recorded model, in the first of its possible places that holds its weights."""
        for place in self._places(name, root):
            if (source := _located(place)) and is_model(source, name, wanted, self._workspace):
                return source.name
        return None

    def promote(self, old: str, new: str) -> Switch:
        before, after = locate(old), locate(new)
        if chain := self._chain(before, self.standing()):
            raise UserError(f"{chain[-1].new} has replaced {old} since, and {new} has not been compared with it.")
        self._link_back(before.name, after.name)
        identities = [identity(source, self._workspace) for source in (before, after)]
        return self._make("promote", before.name, after.name, *identities)

    def roll_back(self) -> Switch:
        if not (standing := self.standing()):
            raise UserError(f"{self._workspace.folder} has no promotion to roll back.")
        last = standing[-1]
        old, new = (
            self.find(name, wanted, last.root) or self._places(name, last.root)[0]
            for name, wanted in [(last.new, last.new_identity), (last.old, last.old_identity)]
        )
        return self._make("rollback", old, new, last.new_identity, last.old_identity)

    def report(self, switch: Switch, state: State, reason: str | None = None) -> None:
        self._workspace.write("UPDATE switches SET state = ?, reason = ? WHERE id = ?", state, reason, switch.id)

    def needs(self, folder: Path) -> bool:
        """Whether a standing promotion serves the model in this folder, or could be rolled back to it."""
        source = locate(folder)
        return any(
            is_model(source, name, wanted, self._workspace) and is_same(folder, self.find(name, wanted, root) or folder)
            for _, _, old, new, _, _, old_identity, new_identity, root in self.standing()
            for name, wanted in [(old, old_identity), (new, new_identity)]
        )

    def _chain(self, source: Source, standing: list[Switch]) -> list[Switch]:
        chain: list[Switch] = []
        for switch in standing:
            if switch.follows(chain[-1]) if chain else self.replaces(switch, source):
                chain.append(switch)
        return chain

    def _places(self, name: str, root: str | None) -> list[str]:
        """Where a model may be: it moved with the workspace, or with the model that it replaced, or not at all."""
        moves = [(root or "", str(self._workspace.folder)), *self._model_move]
        return [*(relocate(name, before, after) for before, after in moves if before != after), name]

    def _make(self, kind: str, old: str, new: str, *identities: str | None) -> Switch:
        """Record a switch, and wait for a server to make it."""
        columns = "kind, old, new, old_identity, new_identity, root"
        insert = f"INSERT INTO switches ({columns}) VALUES (?, ?, ?, ?, ?, ?) RETURNING *"
        [row] = self._workspace.write(insert, kind, old, new, *identities, str(self._workspace.folder))
        switch, began = Switch(*row), time.monotonic()
        while time.monotonic() - began < {None: NOTICE_SECONDS, "loading": LOAD_SECONDS}.get(switch.state, 0):
            time.sleep(0.1)
            switch = self.after(switch.id - 1)[0]
        if switch.state == "failed":
            raise UserError(f"The server could not load {new}, and still runs {old}: {switch.reason}")
        return switch

    def _link_back(self, *models: str) -> None:
        """Record this workspace beside each run's folder, where `check_replaceable` looks."""
        for folder in (Path(model) for model in models if Path(model, "run.json").exists()):
            links, link = _backlinks(folder), [str(self._workspace.folder), str(folder)]
            if link not in links:
                with suppress(UserError):  # where nothing can be written, nothing can be overwritten
                    record = {"format_version": _BACKLINKS_VERSION, "workspaces": [*links, link]}
                    write_json(make_private_folder(folder) / _BACKLINKS, record)

    def _with_identities(self, switch: Switch) -> Switch:
        """Migrate a promotion of version 1, which has only paths. It stays as it is until its new model is found.

        That model's run.json says where the workspace was, and which weights the run started from.
        """
        here, parts = self._workspace.folder, Path(switch.new).parts
        guesses = (parent.joinpath(*parts[cut:]) for parent in (here, *here.parents) for cut in range(1, len(parts)))
        folder, root = Path(switch.new), str(here)
        for guess in guesses:
            was_at = workspace_of(guess)
            if was_at and relocate(switch.new, was_at, here) == str(guess):
                folder, root = guess, was_at
                break
        run, new = read_json(folder / "run.json"), _located(str(folder))
        if not new or switch.old not in run.get("models", {}):
            return switch
        old = self._places(switch.old, root)[0]
        identities = run["models"][switch.old], identity(new, self._workspace)
        update = "UPDATE switches SET old_identity = ?, new_identity = ?, root = ? WHERE id = ? RETURNING *"
        self._link_back(old, new.name)
        return Switch(*self._workspace.write(update, *identities, root, switch.id)[0])


def check_replaceable(folder: Path) -> None:
    """Refuse to replace a model that a workspace serves by a promotion, or could roll back to."""
    folder = folder.resolve()
    if (folder / "config.json").exists():
        for workspace in map(Workspace, dict.fromkeys(_workspaces_near(folder))):
            if os.access(workspace.path, os.R_OK) and Promotions(workspace).needs(folder):
                raise UserError(
                    f"{folder} is in service, or kept for a rollback, in the workspace {workspace.folder}. "
                    f"Choose another --out, or first run `tutelage rollback --workspace {workspace.folder}`."
                )


def _workspaces_near(folder: Path) -> Iterator[str | Path]:
    for workspace, was_at in _backlinks(folder):
        yield from (relocate(workspace, was_at, folder), workspace)
    # Version 1 wrote no backlinks. A successor's run.json names its workspace, and default ones are in workspaces/.
    yield from filter(None, map(workspace_of, folder.parent.glob("*/")))
    yield from (path.parent for path in Path.cwd().glob(f"*/{DATABASE}"))
    for parent in Path.cwd(), *folder.parents:
        yield from (path.parent for path in parent.glob(f"workspaces/*/{DATABASE}"))


def _backlinks(folder: Path) -> list[list[str]]:
    """Pairs of a workspace's path and the path that this model had at the time."""
    record = read_json(path := private_folder(folder) / _BACKLINKS)
    check_version(path, record.get("format_version", 0), _BACKLINKS_VERSION)
    return record.get("workspaces", [])


def _located(name: str) -> Source | None:
    with suppress(UserError):
        return locate(name)
    return None
