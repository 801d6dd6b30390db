"""A workspace's SQLite database. It is created by the first write."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tutelage.errors import UserError
from tutelage.formats.files import check_version

DATABASE = "feedback.db"
_APPLICATION_ID = 0x54555445  # "TUTE"
# Item N takes a database from format version N to N + 1. A new database goes through all of them.
_MIGRATIONS = [
    [
        """CREATE TABLE feedback (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            subject TEXT UNIQUE,  -- only version 1 uses it
            created INTEGER NOT NULL,
            model TEXT NOT NULL,
            completion_id TEXT,
            choice INTEGER NOT NULL,
            messages TEXT NOT NULL,  -- this and the next three are JSON
            tools TEXT,
            answer TEXT,
            rejected TEXT,
            rating TEXT CHECK (rating IN ('up', 'down')),
            correction TEXT
        )""",
        "CREATE INDEX feedback_by_completion ON feedback (completion_id)",
        """CREATE TABLE switches (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            kind TEXT NOT NULL CHECK (kind IN ('promote', 'rollback')),
            old TEXT NOT NULL,
            new TEXT NOT NULL,
            state TEXT CHECK (state IN ('loading', 'switched', 'failed')),  -- as a running server reports it
            reason TEXT
        )""",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ],
    [
        "ALTER TABLE feedback ADD owner TEXT",
        "ALTER TABLE feedback ADD voter TEXT",
        "ALTER TABLE feedback ADD rejected_id TEXT",
        "ALTER TABLE switches ADD old_identity TEXT",
        "ALTER TABLE switches ADD new_identity TEXT",
        "ALTER TABLE switches ADD root TEXT",  # where the workspace was when the row's paths were recorded
        "CREATE TABLE runs (folder TEXT NOT NULL, root TEXT NOT NULL, PRIMARY KEY (folder, root))",  # of `improve`
        "CREATE TABLE identities (folder TEXT PRIMARY KEY, stamp TEXT NOT NULL, identity TEXT NOT NULL)",  # a cache
    ],
    [
        "ALTER TABLE feedback ADD rejected_model TEXT",
        "ALTER TABLE feedback ADD tie INTEGER NOT NULL DEFAULT 0",
    ],
]
FORMAT_VERSION = len(_MIGRATIONS)


class Workspace:
    """Any number of threads and processes may use one. A write is on the disk when it returns."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.path = self.folder / DATABASE
        if self.folder.is_file():
            raise UserError(f"--workspace {folder} is a file. Name a folder.")

    def is_ours(self) -> bool:
        """Whether there is a readable database whose header has our application id."""
        with suppress(OSError), self.path.open("rb") as file:
            return int.from_bytes(file.read(72)[68:]) == _APPLICATION_ID
        return False

    def read(self, statement: str, *values: Any) -> Sequence[sqlite3.Row]:
        """Like `write`, but returns no rows where there is no database, and creates none."""
        return self.write(statement, *values) if self.path.exists() else []

    def write(self, statement: str, *values: Any) -> Sequence[sqlite3.Row]:
        with self._connection() as connection, connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=30)) as connection:
                connection.row_factory = sqlite3.Row
                # secure_delete zeroes freed pages. The default journal is removed at each commit, unlike a WAL.
                connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
                if self._version(connection) < FORMAT_VERSION:
                    self._migrate(connection)
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"Cannot use {self.path}: {error}.") from None

    def _version(self, connection: sqlite3.Connection) -> int:
        facts = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = connection.execute(facts).fetchone()
        if tables and application != _APPLICATION_ID:
            raise UserError(f"{self.path} is another program's database. Choose another --workspace.")
        check_version(self.path, version, FORMAT_VERSION)
        return version

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for migration in _MIGRATIONS[self._version(connection) :]:  # another process may have got there first
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def relocate(path: str, before: str, after: str | Path) -> str:
    """Where `path` is now, if it moved together with a folder that went from `before` to `after`."""
    if not (Path(path).is_absolute() and Path(path).anchor == Path(before).anchor):  # on the Hub, or another drive
        return path
    return os.path.normpath(Path(after, os.path.relpath(path, before)))
