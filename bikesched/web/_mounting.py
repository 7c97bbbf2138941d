"""ASGI middleware that finds the prefix where the UI is mounted, and adds security and cache headers."""

from __future__ import annotations

from urllib.parse import unquote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def mounted(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Only static files have an ETag. Revalidating them keeps browsers current after an upgrade.
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        if scope["type"] == "http":
            prefix, page = _split(scope)
            scope = {**scope, "root_path": prefix, "path": prefix + (page or "/")}
        await app(scope, receive, send_with_headers)

    return serve


def _split(scope: Scope) -> tuple[str, str]:
    """The prefix as the browser sees it, and the UI's own part of the path. Neither ends in a slash."""
    prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"].rstrip("/")
    if not prefix:  # some frameworks strip the prefix from the path without setting root_path
        asked = unquote((scope.get("raw_path") or b"").partition(b"?")[0]).rstrip("/")
        return asked.removesuffix(path) if asked.endswith(path) else "", path
    if f"{path}/".startswith(f"{prefix}/"):
        return prefix, path.removeprefix(prefix)
    # Where the app and not the server sets root_path, the path lacks the part of the prefix that a proxy took off.
    return prefix, path.removeprefix(prefix.removeprefix(scope.get("app_root_path", "")))
