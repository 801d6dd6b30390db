"""Errors as the OpenAI API gives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from tutelage.errors import ContextOverflow, UserError

_KINDS = {429: "rate_limit_error", **dict.fromkeys([500, 502, 503, 508], "server_error")}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        message, param = (text and text.encode(errors="backslashreplace").decode() for text in (message, param))  # type: ignore[assignment]
        kind = _KINDS.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status in (429, 503) else None)


def as_api_error(error: Exception) -> ApiError:
    """The text of an unexpected error is for the log alone."""
    if isinstance(error, ApiError):
        return error
    return ApiError(500, str(error) if isinstance(error, UserError) else "The server's log has the cause.")


@contextmanager
def as_bad_request(param: str) -> Iterator[None]:
    """Turns a UserError raised in the block into a 400 whose `param` is this request field."""
    try:
        yield
    except UserError as error:
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        raise ApiError(400, str(error), param, code) from None
