"""The web UI as a Django view. It runs on bikesched's event loop, so it works alike under WSGI and ASGI."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from django.contrib.admin.views.decorators import staff_member_required
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, re_path
from django.views.decorators.csrf import csrf_exempt
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Scope

from bikesched._app.frameworks import call_on_loop
from bikesched.contrib.django._instance import bikesched
from bikesched.web import Access, admin_app

_ACCESS = "bikesched.access"


def admin_urls(
    *, access: Callable[[HttpRequest], Access | None] | None = None, show_payloads: bool = False
) -> tuple[list[URLPattern], str, str]:
    """For `path("admin/jobs/", admin_urls())`. It sends all but active staff to the login of Django's admin.

    Args:
        access: Says what a member of staff may do, or returns None to refuse. By default all of them may look, and
            superusers may make changes.
        show_payloads: As in `admin_app`.
    """
    app_for = lru_cache(maxsize=1)(partial(admin_app, auth=_access_in_scope, show_payloads=show_payloads))

    @csrf_exempt  # the UI checks a token of its own, and the origin
    @staff_member_required
    def view(request: HttpRequest, page: str = "") -> HttpResponse:
        if (granted := (access or _superusers_operate)(request)) is None:
            raise PermissionDenied
        scope, body = _scope(request, page) | {_ACCESS: granted}, request.body
        return _response(call_on_loop(bikesched, lambda started: _serve(app_for(started), scope, body)))

    return [re_path(r"^$", view, name="overview"), re_path(r"^(?P<page>.+)$", view)], "bikesched", "bikesched"


def _superusers_operate(request: Any) -> Access:
    return Access(request.user.get_username(), operate=bool(getattr(request.user, "is_superuser", False)))


async def _access_in_scope(request: Request) -> Access:
    access: Access = request.scope[_ACCESS]
    return access


def _scope(request: HttpRequest, page: str) -> dict[str, Any]:
    query = request.META.get("QUERY_STRING", "")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": request.path.removesuffix(page),
        "query_string": query.encode("utf-8" if hasattr(request, "scope") else "latin-1"),  # as Django decoded it
        "headers": [(name.lower().encode(), str(value).encode("latin-1")) for name, value in request.headers.items()],
    }


async def _serve(app: ASGIApp, scope: Scope, body: bytes) -> list[Message]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, incoming.get, send)
    return sent


def _response(sent: list[Message]) -> HttpResponse:
    start, *parts = sent
    response = HttpResponse(b"".join(part.get("body", b"") for part in parts), status=start["status"])
    for name, value in start["headers"]:
        if name.lower() == b"set-cookie":
            response.cookies.load(value.decode("latin-1"))
        else:
            response[name.decode("latin-1")] = value.decode("latin-1")
    return response
