"""Who may call the server. These checks read only the headers, so they refuse a request before its body arrives."""

import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from helpers.serve.errors import Refusal

OPEN_PATHS = {"/health"}
LOCAL_NAMES = {"localhost", "host.docker.internal"}


class Guards:
    """ASGI middleware. `is_loopback` says whether the server listens on this machine alone."""

    def __init__(self, app: ASGIApp, api_key: str | None, is_loopback: bool) -> None:
        self.app, self.api_key, self.is_loopback = app, api_key, is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        responder = refusal.response() if refusal else self.app
        await responder(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        """Any web page can make its visitor's browser call localhost. The browser then names the page in Origin.

        A page can also point its own domain at this machine, which is called DNS rebinding. Its requests then have
        the same origin as the server, and only the domain in the Host header shows that a page sent them.
        """
        host = headers.get("host", "")
        is_direct = _is_direct(host)
        if "origin" in headers and not (is_direct and headers["origin"] == f"http://{host}"):
            return Refusal(403, "A web page can't use this server; call it from a program, or from the page's backend.")
        if self.api_key is None and self.is_loopback and not is_direct:
            return Refusal(403, f"The Host is {host!r:.60}; use localhost, or start the server with --api-key.")
        if self.api_key and path not in OPEN_PATHS and not _has_key(headers, self.api_key):
            message = "The API key is missing or wrong; send the header `Authorization: Bearer KEY`."
            return Refusal(401, message, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        return None


def _is_direct(host: str) -> bool:
    """Is this an IP address, or a name that no public DNS server answers for?"""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in LOCAL_NAMES or bool(ipaddress.ip_address(name))
    return False


def _has_key(headers: Headers, api_key: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), api_key.encode())
