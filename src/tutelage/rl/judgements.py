"""The cache of a judge's scores, with the tokens that they took."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tutelage.formats.files import add_to_log, check_version, read_log, write_log

FORMAT_VERSION = 1


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Judgements:
    """With its log on the disk, a resumed run gets the scores that the killed one got, and does not pay twice."""

    def __init__(self) -> None:
        self.tokens = 0
        self._values: dict[str, Any] = {}
        self._path: Path | None = None

    def keep_in(self, path: Path) -> None:
        head, *lines = read_log(path) or [{"format_version": FORMAT_VERSION}]
        check_version(path, head["format_version"], FORMAT_VERSION)
        write_log(path, [head, *lines])  # without a last line that a kill cut short
        for line in lines:
            self.add(line["key"], line["value"], line["tokens"])
        self._path = path

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def add(self, key: str, value: Any, tokens: int = 0) -> None:
        """A `value` of None is a failure: its tokens count, and it is asked for again."""
        self._values[key], self.tokens = value, self.tokens + tokens
        if self._path:
            add_to_log(self._path, {"key": key, "value": value, "tokens": tokens})
