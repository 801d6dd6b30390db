"""People's feedback, as the workspace stores it."""

import json
import sqlite3
import time
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tutelage.errors import UserError
from tutelage.feedback.workspace import Workspace
from tutelage.text.messages import Message, Tool

_JSON_COLUMNS = "messages", "tools", "answer", "rejected"
_NOT_SHOWN = "owner", "voter", "rejected_id"
_OWNED = "(?1 IS NULL OR owner = ?1)"


@dataclass
class Entry:
    """An answer to `messages`, with a rating, a correction or both; or else with an answer that it beat or tied."""

    model: str
    messages: list[Message]
    tools: list[Tool] | None
    answer: Message | None  # a correction needs none
    completion_id: str | None = None
    choice: int = 0
    rating: Literal["up", "down"] | None = None
    correction: str | None = None
    rejected: Message | None = None
    created: int = field(default_factory=lambda: int(time.time()))
    id: int | None = None
    owner: str | None = None  # the hash of the token that may read and delete it
    voter: str | None = None  # the hash of the request's `user`
    rejected_id: str | None = None
    rejected_model: str | None = None
    tie: bool = False  # `answer` and `rejected` were found equally good

    @property
    def liked(self) -> bool:
        """An answer that needed a correction is not a good one, whichever thumb it got."""
        return self.rating == "up" and not self.correction

    @property
    def loser(self) -> Message | None:
        return None if self.tie else self.rejected

    def as_json(self) -> dict[str, Any]:
        return {"object": "feedback"} | {key: value for key, value in vars(self).items() if key not in _NOT_SHOWN}

    def revises(self, earlier: "Entry") -> bool:
        """Whether both are one person's feedback on the same answer, or on the same two answers in either order."""
        if _normalized(self.answer, self.rejected) != _normalized(earlier.answer, earlier.rejected):
            return False
        if self.completion_id and not self.rejected:  # a client may leave out the system prompt, or early turns
            same_completion = (self.completion_id, self.choice) == (earlier.completion_id, earlier.choice)
            return same_completion and _normalized(self.messages[-1]) == _normalized(earlier.messages[-1])
        if self.rejected_id and earlier.rejected_id:  # a greedy model gives two people the same texts
            return {self.completion_id, self.rejected_id} == {earlier.completion_id, earlier.rejected_id}
        if self.correction and earlier.correction and not (self.owner or self.voter):  # maybe two people's
            return self.correction == earlier.correction and self.messages == earlier.messages
        return (self.messages, self.tools) == (earlier.messages, earlier.tools)


class Entries:
    """A method that takes an `owner` sees only that owner's entries, or all of them if it is None."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def save(self, entry: Entry) -> tuple[Entry, list[Entry]]:
        """Store an entry in place of those that it revises, so a changed or repeated vote counts once.

        Returns it as stored, and the entries that it replaced.
        """
        with self._workspace.transaction() as database:
            replaced = [earlier for earlier in _candidates(database, entry) if entry.revises(earlier)]
            for earlier in reversed(replaced):  # only version 1 stored more than one
                entry = _merged(earlier, entry)
                database.execute("DELETE FROM feedback WHERE id = ?", [earlier.id])
            values = vars(entry) | {name: _to_json(getattr(entry, name)) for name in _JSON_COLUMNS}
            insert = f"INSERT INTO feedback ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
            return replace(entry, id=database.execute(insert, [*values.values()]).lastrowid), replaced

    def about(self, completion_id: str, choice: int) -> list[Entry]:
        return self._select("WHERE completion_id = ? AND choice = ? ORDER BY id DESC", completion_id, choice)

    def all(self) -> list[Entry]:
        """Oldest first."""
        return self._select("ORDER BY id")

    def required(self) -> list[Entry]:
        """`all`, for a command that needs some."""
        if entries := self.all():
            return entries
        raise UserError(f"{self._workspace.folder} holds no feedback. Check --workspace, or rate some answers first.")

    def newest(self, limit: int, before: int, owner: str | None = None) -> list[Entry]:
        return self._select(f"WHERE {_OWNED} AND id < ?2 ORDER BY id DESC LIMIT ?3", owner, before, limit)

    def counts(self, owner: str | None = None) -> dict[str, int]:
        sums = "total(rating = 'up'), total(rating = 'down'), count(correction), count(rejected)"
        rows = self._workspace.read(f"SELECT {sums} FROM feedback WHERE {_OWNED}", owner)
        totals = map(int, rows[0]) if rows else [0] * 4
        return dict(zip(("up", "down", "corrections", "comparisons"), totals, strict=True))

    def get(self, number: int, owner: str | None = None) -> Entry | None:
        return next(iter(self._select(f"WHERE {_OWNED} AND id = ?2", owner, number)), None)

    def delete(self, number: int) -> None:
        self._workspace.read("DELETE FROM feedback WHERE id = ?", number)

    def withdraw(self, number: int, part: Literal["rating", "correction"]) -> Entry | None:
        """What is left of the entry. One with no feedback left is deleted."""
        with self._workspace.transaction() as database:
            database.execute(f"UPDATE feedback SET {part} = NULL WHERE id = ?", [number])
            database.execute(
                "DELETE FROM feedback WHERE id = ? AND coalesce(rating, correction, rejected) IS NULL", [number]
            )
        return self.get(number)

    def _select(self, clauses: str, *values: Any) -> list[Entry]:
        return list(map(_entry, self._workspace.read(f"SELECT * FROM feedback {clauses}", *values)))


def _candidates(database: sqlite3.Connection, entry: Entry) -> list[Entry]:
    """The same person's entries, oldest first. One that names no person is taken to be theirs if it has their id."""
    if entry.completion_id and not entry.rejected:
        where = "(owner IS NULL OR owner = ?) AND (voter IS NULL OR voter = ?) AND completion_id = ?"
        values = [entry.owner, entry.voter, entry.completion_id]
    else:  # a reversed comparison has the other answer's id
        where = "owner IS ? AND voter IS ? AND messages = ? AND (completion_id IS NULL OR rejected IS NOT NULL)"
        values = [entry.owner, entry.voter, _to_json(entry.messages)]
    return list(map(_entry, database.execute(f"SELECT * FROM feedback WHERE {where} ORDER BY id", values)))


def _merged(earlier: Entry, later: Entry) -> Entry:
    if later.rejected:
        return replace(later, id=earlier.id, created=earlier.created)
    given = {name: value for name in ("rating", "correction", "owner", "voter") if (value := getattr(later, name))}
    return replace(earlier, **given)


def _normalized(*messages: Message | None) -> list[str]:
    """What messages say, apart from their order, the spaces around them and their calls' ids."""
    return sorted(
        json.dumps([message["content"].strip(), [call["function"] for call in message.get("tool_calls", [])]])
        for message in messages
        if message
    )


def _to_json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _entry(row: sqlite3.Row) -> Entry:
    values = dict(row) | {name: row[name] and json.loads(row[name]) for name in _JSON_COLUMNS}
    del values["subject"]
    return replace(Entry(**values), tie=bool(row["tie"]))
