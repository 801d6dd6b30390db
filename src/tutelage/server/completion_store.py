"""Stored chat completions, in an SQLite database of bounded size. It is created by the first write."""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tutelage.errors import UserError
from tutelage.formats.files import check_version
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json

FORMAT_VERSION = 1
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;  -- the file shrinks when rows are deleted
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS completions (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    model TEXT NOT NULL,
    asked TEXT NOT NULL,  -- the request's model, which may be another name than the one that answered
    recorded INTEGER NOT NULL,  -- 1 if the upstream answered
    shadow_model TEXT,
    shadow_outcome TEXT CHECK (shadow_outcome IN ('agreed', 'differed', 'refused')),
    shadow_chrf REAL,
    shadow_answer TEXT,  -- this and the rest are JSON
    metadata TEXT NOT NULL,
    request TEXT NOT NULL,
    completion TEXT NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Shadowed(NamedTuple):
    """How one of our models did on a recorded call."""

    model: str
    outcome: Literal["agreed", "differed", "refused"]
    chrf: float | None
    answer: Json | str  # its message, or why it gave none


@dataclass(frozen=True)
class Stored:
    number: int  # which rises with time
    request: Json
    completion: Json  # with its metadata
    shadow_answer: Json | str | None

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Stored":
        completion = json.loads(row["completion"]) | {"id": row["id"], "metadata": json.loads(row["metadata"])}
        return cls(row["number"], json.loads(row["request"]), completion, json.loads(row["shadow_answer"] or "null"))

    @property
    def answer(self) -> Json:
        return self.completion["choices"][0]["message"]


@dataclass(frozen=True)
class Selection:
    """The completions that meet every condition that is given."""

    model: str = ""  # the name that was asked for, or that answered
    metadata: dict[str, str] = field(default_factory=dict)
    asked: str = ""
    recorded: bool | None = None
    after: int | None = None
    before: int | None = None
    shadow: tuple[str, str] | None = None  # a model and its outcome
    unshadowed: bool = False

    def sql(self) -> tuple[str, list[Any]]:
        """A WHERE clause, and the values for its placeholders."""
        simple = {"? IN (model, asked)": self.model or None, "asked = ?": self.asked or None}
        numeric = {"recorded = ?": self.recorded, "number > ?": self.after, "number < ?": self.before}
        conditions: list[tuple[str, Sequence[Any]]] = [
            (text, [value]) for text, value in [*simple.items(), *numeric.items()] if value is not None
        ]
        has_pair = "EXISTS (SELECT 1 FROM json_each(metadata) WHERE key = ? AND value = ?)"
        conditions += [(has_pair, pair) for pair in self.metadata.items()]
        conditions += [("shadow_model = ? AND shadow_outcome = ?", self.shadow)] if self.shadow else []
        conditions += [("shadow_model IS NULL", [])] if self.unshadowed else []
        return " AND ".join(text for text, _ in conditions) or "1", [value for _, own in conditions for value in own]


class CompletionStore:
    """Any number of threads and processes may use one. Deleted text is overwritten."""

    def __init__(self, workspace: Path, limit: int) -> None:
        """Beyond `limit` bytes, the oldest completions are deleted."""
        self.path, self.limit = workspace / "completions.db", limit
        self._query("SELECT 1")  # a database that cannot be used is refused at the start

    def add(self, request: Json, completion: Json, recorded: bool = False) -> None:
        texts = list(map(json.dumps, [request.get("metadata") or {}, request, completion]))
        if sum(map(len, texts)) > self.limit // 2:  # it would push out most of the others
            return
        columns = "id, model, asked, recorded, metadata, request, completion"
        insert = f"INSERT OR IGNORE INTO completions ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)"
        key, rest = completion["id"], [completion["model"], request.get("model", ""), recorded, *texts]
        with self._connection() as connection, connection:
            for unique in key, f"{key}-{secrets.token_hex(8)}":  # some providers repeat their ids
                if connection.execute(insert, [unique, *rest]).rowcount:
                    break
            self._trim(connection)

    def get(self, key: str) -> Stored:
        for row in self._query("SELECT * FROM completions WHERE id = ?", key):
            return Stored.of(row)
        raise ApiError(404, f"There is no stored completion {key!r}.")

    def number_of(self, key: str) -> int | None:
        return next((row["number"] for row in self._query("SELECT number FROM completions WHERE id = ?", key)), None)

    def last_number(self) -> int:
        return next((last or 0 for [last] in self._query("SELECT max(number) FROM completions")), 0)

    def find(self, selection: Selection, limit: int, newest_first: bool = False) -> list[Stored]:
        (where, values), order = selection.sql(), "DESC" if newest_first else "ASC"
        rows = self._query(f"SELECT * FROM completions WHERE {where} ORDER BY number {order} LIMIT ?", *values, limit)
        return list(map(Stored.of, rows))

    def count(self, selection: Selection) -> int:
        where, values = selection.sql()
        return sum(found for [found] in self._query(f"SELECT count(*) FROM completions WHERE {where}", *values))

    def shadow_scores(self, model: str) -> Sequence[sqlite3.Row]:
        """The outcome and the chrF of each call that a model has shadowed."""
        return self._query("SELECT shadow_outcome, shadow_chrf FROM completions WHERE shadow_model = ?", model)

    def set_shadow(self, number: int, shadowed: Shadowed) -> None:
        columns = "shadow_model = ?, shadow_outcome = ?, shadow_chrf = ?, shadow_answer = ?"
        values = [*shadowed[:-1], json.dumps(shadowed.answer), number]
        with self._connection() as connection, connection:
            connection.execute(f"UPDATE completions SET {columns} WHERE number = ?", values)
            self._trim(connection)

    def set_metadata(self, key: str, metadata: dict[str, str]) -> None:
        self._query("UPDATE completions SET metadata = ? WHERE id = ?", json.dumps(metadata), key)

    def delete(self, key: str) -> None:
        self._query("DELETE FROM completions WHERE id = ?", key)

    def clear(self) -> None:
        self._query("DELETE FROM completions")

    def _trim(self, connection: sqlite3.Connection) -> None:
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        used = f"SELECT (page_count - freelist_count) * page_size FROM {pages}"
        oldest = "DELETE FROM completions WHERE number = (SELECT min(number) FROM completions)"
        while connection.execute(used).fetchall()[0][0] > self.limit and connection.execute(oldest).rowcount:
            pass

    def _query(self, statement: str, *values: Any) -> Sequence[sqlite3.Row]:
        """No rows where there is no database yet."""
        if not self.path.exists():
            return []
        with self._connection() as connection, connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=30)) as connection:
                connection.row_factory = sqlite3.Row
                connection.execute("PRAGMA secure_delete = ON")
                [[version]] = connection.execute("PRAGMA user_version")
                check_version(self.path, version, FORMAT_VERSION)
                if not version:
                    connection.executescript(_SCHEMA)
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"Cannot use {self.path}: {error}.") from None
