"""A batch's input file: a request on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from tutelage.server.body import MAX_BODY, Body
from tutelage.server.errors import ApiError
from tutelage.server.exchange import Json

MAX_REQUESTS = 50_000
MAX_ERRORS = 100  # that are reported


class Line(Body):
    custom_id: str
    method: Literal["POST"]
    url: str
    body: dict[str, Any]


def numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def validate(path: Path, endpoint: str) -> tuple[int, list[Json]]:
    """The number of requests, and the file's errors. A fault inside a `body` is only that request's."""
    ids, errors = set[str](), []
    for number, text in numbered_lines(path):
        try:
            ids.add(_checked(text, endpoint, ids).custom_id)
        except ApiError as error:
            found = error.body["error"]
            errors.append(
                {"code": "invalid_line", "line": number, "message": found["message"], "param": found["param"]}
            )
        if len(errors) == MAX_ERRORS:
            break
    if not (ids or errors):
        errors.append({"code": "empty_file", "line": None, "message": "The file has no requests.", "param": None})
    return len(ids), errors


def _checked(text: bytes, endpoint: str, earlier: set[str]) -> Line:
    if len(earlier) == MAX_REQUESTS:
        raise ApiError(400, f"A batch may have {MAX_REQUESTS:,} requests.")
    if len(text) > MAX_BODY:
        raise ApiError(400, f"The request is over {MAX_BODY // 2**20} MB.")
    if (line := Line.parse(text)).url != endpoint:
        raise ApiError(400, f"url must be the batch's endpoint, {endpoint}.", "url")
    if line.custom_id in earlier:
        raise ApiError(400, "An earlier line has the same custom_id.", "custom_id")
    return line
