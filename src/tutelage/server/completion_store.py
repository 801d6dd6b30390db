"""Stored chat completions, in an SQLite database of bounded size. It is created by the first write."""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    metadata TEXT NOT NULL,  -- this and the next two are JSON
    request TEXT NOT NULL,
    completion TEXT NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Stored:
    number: int  # which rises with time
    request: Json
    completion: Json  # with its metadata

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Stored":
        completion = json.loads(row["completion"]) | {"id": row["id"], "metadata": json.loads(row["metadata"])}
        return cls(row["number"], json.loads(row["request"]), completion)


class CompletionStore:
    """Any number of threads and processes may use one. Deleted text is overwritten."""

    def __init__(self, workspace: Path, limit: int) -> None:
        """Beyond `limit` bytes, the oldest completions are deleted."""
        self.path, self.limit = workspace / "completions.db", limit
        self._query("SELECT 1")  # a database that cannot be used is refused at the start

    def add(self, request: Json, completion: Json) -> None:
        texts = list(map(json.dumps, [request.get("metadata") or {}, request, completion]))
        if sum(map(len, texts)) > self.limit // 2:  # it would push out most of the others
            return
        with self._connection() as connection, connection:
            insert = "INSERT OR IGNORE INTO completions (id, model, metadata, request, completion) VALUES (?,?,?,?,?)"
            key = completion["id"]
            while not connection.execute(insert, [key, completion["model"], *texts]).rowcount:
                key = f"{completion['id']}-{secrets.token_hex(4)}"  # some providers repeat their ids
            self._trim(connection)

    def get(self, key: str) -> Stored:
        for row in self._query("SELECT * FROM completions WHERE id = ?", key):
            return Stored.of(row)
        raise ApiError(404, f"There is no stored completion {key!r}.")

    def number_of(self, key: str) -> int | None:
        return next((row["number"] for row in self._query("SELECT number FROM completions WHERE id = ?", key)), None)

    def find(
        self, model: str, metadata: dict[str, str], after: int | None, limit: int, newest_first: bool = False
    ) -> list[Stored]:
        """Those that follow the number `after`. A `model` matches the name that was asked for, or that answered."""
        conditions: list[tuple[str, list[Any]]] = [("true", [])]
        if model:
            conditions += [("? IN (model, json_extract(request, '$.model'))", [model])]
        if after is not None:
            conditions += [(f"number {'<' if newest_first else '>'} ?", [after])]
        has_pair = "EXISTS (SELECT 1 FROM json_each(metadata) WHERE key = ? AND value = ?)"
        conditions += [(has_pair, list(pair)) for pair in metadata.items()]
        where, order = " AND ".join(text for text, _ in conditions), "DESC" if newest_first else "ASC"
        values = [value for _, own in conditions for value in own]
        rows = self._query(f"SELECT * FROM completions WHERE {where} ORDER BY number {order} LIMIT ?", *values, limit)
        return list(map(Stored.of, rows))

    def set_metadata(self, key: str, metadata: dict[str, str]) -> None:
        self._query("UPDATE completions SET metadata = ? WHERE id = ?", json.dumps(metadata), key)

    def delete(self, key: str) -> None:
        self._query("DELETE FROM completions WHERE id = ?", key)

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
