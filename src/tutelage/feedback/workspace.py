"""A workspace's SQLite database. Nothing is created until there is something to keep."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tutelage.errors import UserError
from tutelage.formats.files import check_version

FORMAT_VERSION = 1
_APPLICATION_ID = 0x54555445  # "TUTE"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS feedback (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    subject TEXT UNIQUE,  -- names a completion's answer, so that a later rating of it replaces an earlier one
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
);
CREATE INDEX IF NOT EXISTS feedback_by_completion ON feedback (completion_id);
CREATE TABLE IF NOT EXISTS switches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL CHECK (kind IN ('promote', 'rollback')),
    old TEXT NOT NULL,
    new TEXT NOT NULL,
    state TEXT CHECK (state IN ('loading', 'switched', 'failed')),  -- as a running server reports it
    reason TEXT
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Workspace:
    """Any number of threads and processes may use one. A write is on the disk when it returns."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().resolve()
        self.path = self.folder / "feedback.db"
        if self.folder.is_file():
            raise UserError(f"--workspace {folder} is a file. Name a folder.")

    def read(self, statement: str, *values: Any) -> Sequence[sqlite3.Row]:
        """For any statement that has nothing to do in an empty workspace."""
        return self.write(statement, *values) if self.path.exists() else []

    def write(self, statement: str, *values: Any) -> Sequence[sqlite3.Row]:
        with self._connection() as connection, connection:
            return connection.execute(statement, values).fetchall()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=30)) as connection:
                connection.row_factory = sqlite3.Row
                connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
                self._check(connection)
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"Cannot use {self.path}: {error}.") from None

    def _check(self, connection: sqlite3.Connection) -> None:
        facts = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        owner, version, tables = connection.execute(facts).fetchone()
        if not tables:
            connection.executescript(_SCHEMA)
        elif owner != _APPLICATION_ID:
            raise UserError(f"{self.path} is another program's database. Choose another --workspace.")
        check_version(self.path, version, FORMAT_VERSION)
