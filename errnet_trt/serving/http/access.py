"""Access control: the token, and the Host and origin checks."""

import ipaddress
import secrets
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import Refusal

_PUBLIC_PATHS = ("/", "/page.js", "/page.css", "/health")
"""The page must load before it can prompt for the token, and a load balancer has none."""


def is_loopback(host: str) -> bool:
    """`host` is not resolved through DNS, since a domain's owner can map it to any address."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _parse_hostname(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _is_cross_site(headers: Headers) -> bool:
    """Only browsers send Sec-Fetch-Site and Origin. Older ones send only Origin."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


@dataclass(frozen=True)
class AccessPolicy:
    host: str = "127.0.0.1"
    """The address that the server listens on."""
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is not None and not (self.token and all("!" <= character <= "~" for character in self.token)):
            raise Refusal(
                "The token must be ASCII with no spaces, and not empty. Create one with: openssl rand -hex 16"
            )
        if not self.token and not is_loopback(self.host):
            raise Refusal(
                f"--host '{self.host}' is not a loopback address, so it requires a token. "
                "Set ERRNET_TRT_TOKEN to a secret, or omit --host."
            )

    def is_authorized(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if not self.token:
            return True
        return scheme.lower() == "bearer" and secrets.compare_digest(credentials.strip().encode(), self.token.encode())

    def get_rejection(self, method: str, path: str, headers: Headers) -> Response | None:
        if is_loopback(self.host) and not is_loopback(_parse_hostname(headers.get("host", ""))):  # DNS rebinding.
            return JSONResponse({"detail": "The Host header must be localhost or a loopback address."}, 403)
        if not self.token and method == "POST" and _is_cross_site(headers):
            return JSONResponse({"detail": "Cross-site requests are not allowed."}, 403)
        if path not in _PUBLIC_PATHS and not self.is_authorized(headers):
            detail = "This server needs its token, in the header Authorization: Bearer TOKEN."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None


class AccessMiddleware:
    """Rejects a request before any of its body is read."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None
        if scope["type"] == "http":
            rejection = self._access.get_rejection(scope["method"], scope["path"], Headers(scope=scope))
        await (rejection or self._app)(scope, receive, send)
