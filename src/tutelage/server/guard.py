"""Decides who may call the server. It is plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects."""

import hmac
import ipaddress
import os
import re
import uuid
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tutelage.options import ServeOptions
from tutelage.server.errors import ApiError

UPSTREAM_KEY_VARIABLE = "TUTELAGE_UPSTREAM_KEY"  # not OPENAI_API_KEY, which must not go to whatever address is named
_PUBLIC_PATHS = re.compile(r"/|/health|/web/[\w.]+")  # these hold no user data, and need no key
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Keys:
    """The server's keys, from its options or else the environment. The admin key also serves as an API key."""

    def __init__(self, options: ServeOptions) -> None:
        self._api = (options.api_key or os.environ.get("TUTELAGE_API_KEY", "")).strip()
        self._admin = (options.admin_key or os.environ.get("TUTELAGE_ADMIN_KEY", "")).strip()
        self.required = bool(self._api)

    def allow(self, headers: Headers) -> bool:
        return _bears(headers, self._api) or _bears(headers, self._admin)

    def allow_admin(self, headers: Headers) -> bool:
        """A server with no key at all answers only its own machine, whose users are trusted."""
        return _bears(headers, self._admin) or not (self._api or self._admin)

    async def require_admin(self, http: Request) -> None:
        """Even on a server with no key, a site that --cors lets in is no admin."""
        own_site = f"http://{http.headers.get('host')}"
        is_foreign = http.headers.get("origin", own_site) != own_site
        if not (_bears(http.headers, self._admin) if is_foreign else self.allow_admin(http.headers)):
            raise ApiError(403, "This needs the server's --admin-key.", code="admin_key_required")


def _bears(headers: Headers, key: str) -> bool:
    sent = headers.get("authorization", "").partition(" ")[2]
    return bool(key) and hmac.compare_digest(sent.encode("latin-1"), os.fsencode(key))


class AccessMiddleware:
    def __init__(self, app: ASGIApp, keys: Keys, cors: Sequence[str]) -> None:
        self._app, self._keys, self._cors = app, keys, cors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._keys.required:  # another site's page does not know the key, so Host and Origin need no check
            if not (_PUBLIC_PATHS.fullmatch(path) or self._keys.allow(headers)):
                return ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
            return None
        # With no key, any web page could call us through its visitor's browser, by CSRF or by DNS rebinding.
        host = headers.get("host", "")
        if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return ApiError(403, "Without --api-key, this server answers only to localhost.")
        if "*" not in self._cors and headers.get("origin", f"http://{host}") not in (f"http://{host}", *self._cors):
            return ApiError(403, "Other web sites may not call this server, unless --cors names them.")
        return None


class HeadersMiddleware:
    """Adds a request id and the security headers to every response, and reports its status."""

    def __init__(self, app: ASGIApp, report: Callable[[int], None]) -> None:
        self._app, self._report = app, report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(_SECURITY_HEADERS)
                headers.setdefault("x-request-id", f"req_{uuid.uuid4().hex}")  # an upstream's own is kept
                self._report(message["status"])
            await send(message)

        await self._app(scope, receive, stamped)
