"""Passes a request on to --upstream, and its response back, byte for byte as it arrives."""

import asyncio
import os
import secrets
from collections.abc import Callable

import httpx2
from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tutelage.errors import UserError
from tutelage.server.delivery import SEND_TIMEOUT
from tutelage.server.errors import ApiError
from tutelage.server.exchange import event
from tutelage.server.guard import UPSTREAM_KEY_VARIABLE, Keys

TIMEOUT = httpx2.Timeout(600, connect=10)  # seconds of silence; the first is the openai client's own
MAX_RECORDED = 16 * 2**20  # bytes of a response: a stream of about 60,000 tokens
# The headers that are passed on, and back, by how their names start. The others are about one hop or one site.
_REQUEST_HEADERS = b"authorization", b"openai-", b"user-agent", b"idempotency-key", b"via"
_RESPONSE_HEADERS = b"content-type", b"openai-", b"retry-after", b"x-ratelimit-", b"x-request-id", b"x-should-retry"

Recorder = Callable[[bytes], object]  # takes the body of a successful response


class Upstream:
    def __init__(self, url: str, keys: Keys) -> None:
        self.url, self._keys = url.rstrip("/"), keys
        try:
            httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise UserError(f"--upstream is not a valid address: {error}") from None
        self._key = os.environ.get(UPSTREAM_KEY_VARIABLE, "").strip()
        self._via = f"1.1 tutelage-{secrets.token_hex(8)}"  # by which it knows a request that it has passed on before
        self.client = httpx2.AsyncClient(timeout=TIMEOUT, limits=httpx2.Limits(max_connections=None))

    def relay(self, route: str, given: Headers, body: bytes, record: Recorder | None) -> Response:
        """`route` is one of the server's own constants, so nothing in a request decides where it goes."""
        if self._via in given.getlist("via"):
            raise ApiError(508, "--upstream leads back to this server.")
        passed = [(name, value) for name, value in given.raw if name.startswith(_REQUEST_HEADERS)]
        if self._key or self._keys.allow(given):  # this server's own keys never leave it
            passed = [(name, value) for name, value in passed if name != b"authorization"]
        own = {"content-type": "application/json", "via": self._via}
        own |= {"authorization": f"Bearer {self._key}"} if self._key else {}
        headers = [*passed, *((name.encode(), value.encode()) for name, value in own.items())]
        request = httpx2.Request("POST", self.url + route.removeprefix("/v1"), headers=headers, content=body)
        return _Relay(self.client, request, record)


class _Relay(Response):
    """If the client disconnects, so does this, and the provider stops writing an answer that it would charge for."""

    def __init__(self, client: httpx2.AsyncClient, request: httpx2.Request, record: Recorder | None) -> None:
        super().__init__()
        self._client, self._request, self._record = client, request, record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay, disconnect = asyncio.create_task(self._relay(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([relay, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            relay.cancel()
            disconnect.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._client.send(self._request, stream=True)
        except httpx2.HTTPError as error:
            return await _failure(error).response()(scope, receive, send)
        headers = [(name.lower(), value) for name, value in response.headers.raw]
        headers = [(name, value) for name, value in headers if name.startswith(_RESPONSE_HEADERS)]
        headers += [(b"x-accel-buffering", b"no")]
        seen, record = bytearray(), self._record if response.is_success else None
        try:
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for part in response.aiter_bytes():
                if record and len(seen) <= MAX_RECORDED:
                    seen += part
                async with asyncio.timeout(SEND_TIMEOUT):
                    await send({"type": "http.response.body", "body": part, "more_body": True})
            await send({"type": "http.response.body"})
        except httpx2.HTTPError as error:
            # A stream that merely ends looks complete. Any other body is left unfinished, which drops the connection.
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                await send({"type": "http.response.body", "body": f"\n\n{event(_failure(error).body)}".encode()})
        except TimeoutError:
            pass
        finally:  # also on a disconnect, since a client may hang up as soon as it has read the last event
            if record and len(seen) <= MAX_RECORDED:
                record(bytes(seen))
            await asyncio.shield(response.aclose())
        return None


def _failure(error: httpx2.HTTPError) -> ApiError:
    return ApiError(502, f"The connection to the upstream failed ({type(error).__name__}).", code="upstream_failed")
