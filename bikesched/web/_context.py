"""What a view gets: the request, its user, and helpers to build the response."""

from __future__ import annotations

import logging
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from hashlib import sha256
from urllib.parse import quote, unquote, urlencode
from uuid import UUID

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from bikesched import Bikesched
from bikesched._base import arguments as check
from bikesched.web._auth import Access
from bikesched.web._overview import OverviewCache
from bikesched.web._templates import TEMPLATES

logger = logging.getLogger("bikesched")

CSRF_COOKIE = "bikesched_csrf"
_NOTICE_COOKIE = "bikesched_notice"


@dataclass(frozen=True, slots=True)
class Site:
    """What all requests to one `admin_app` share."""

    bikesched: Bikesched
    show_payloads: bool
    overview_cache: OverviewCache


@dataclass
class RequestContext:
    site: Site
    request: Request
    access: Access | None = None
    form: Mapping[str, str] = field(default_factory=dict)

    @property
    def bikesched(self) -> Bikesched:
        return self.site.bikesched

    @property
    def user(self) -> str:
        assert self.access is not None
        return self.access.user

    @cached_property
    def query(self) -> dict[str, str]:
        """Without the fields that a form has sent blank, or spaces that were pasted with a value."""
        return {name: value.strip() for name, value in self.request.query_params.items() if value.strip()}

    @property
    def job_id(self) -> UUID:
        return check.job_id_of(self.request.path_params["id"], "the job's id")

    def action(self, known: Collection[str]) -> str:
        if (action := self.request.path_params["action"]) not in known:
            raise HTTPException(404, f"The action must be one of {', '.join(known)}, not {action[:50]!r}.")
        return str(action)

    @property
    def token(self) -> str | None:
        """The same for each submit of one form. A form that is edited, such as after going back, is a new request."""
        sent = sorted((name, value) for name, value in self.form.items() if name != "csrf")
        return sha256(repr((self.here(), sent)).encode()).hexdigest() if "token" in self.form else None

    @cached_property
    def csrf(self) -> str:
        """Forms repeat this cookie's value, which another site can neither read nor guess."""
        known = self.request.cookies.get(CSRF_COOKIE, "")
        return known if re.fullmatch(r"[0-9a-f]{64}", known) else secrets.token_hex(32)

    def url(self, path: str = "", query: Mapping[str, object] | None = None, **changes: object) -> str:
        """A link to one of the UI's own pages, wherever it is mounted. A parameter that is None is left out."""
        fields = {name: value for name, value in {**(query or {}), **changes}.items() if value is not None}
        address = "/" + quote(f"{self.request.scope.get('root_path', '')}/{path}".lstrip("/"))
        return f"{address}?{urlencode(fields)}" if fields else address

    def here(self, **changes: object) -> str:
        """A link to the page that was asked for."""
        scope = self.request.scope
        return self.url(scope["path"].removeprefix(scope["root_path"]).lstrip("/"), self.query, **changes)

    async def page(self, template: str, status: int = 200, **variables: object) -> Response:
        return self.render(template, status, await self.bikesched.admin.now(), **variables)

    async def form_page(self, template: str, problem: str | None, **variables: object) -> Response:
        """A form, filled in with what was sent, or else from the query."""
        values = self.form or self.query
        return await self.page(template, 400 if problem else 200, values=values, problem=problem, **variables)

    def render(self, template: str, status: int, now: datetime | None, **variables: object) -> Response:
        notice = unquote(self.request.cookies.get(_NOTICE_COOKIE, ""))
        html = TEMPLATES.get_template(f"{template}.html").render(
            variables,
            url=self.url,
            here=self.here,
            access=self.access,
            operate=self.access is not None and self.access.operate,
            show_payloads=self.site.show_payloads,
            query=self.query,
            csrf=self.csrf,
            token=lambda: self.form.get("token") or secrets.token_hex(16),
            notice=notice,
            now=now,
        )
        response = HTMLResponse(html, status)
        if self.access is not None:
            self.set_cookie(response, CSRF_COOKIE, self.csrf)
        if notice:
            response.delete_cookie(_NOTICE_COOKIE, self.url())
        return response

    def done(self, url: str, what: str) -> Response:
        logger.info("%s, for %r", what, self.user)
        return self.redirect(url, f"{what}.")

    def redirect(self, url: str, notice: str) -> Response:
        """The next page shows the notice. It travels in a cookie, so that a crafted link cannot set its text."""
        response = RedirectResponse(url, 303)
        self.set_cookie(response, _NOTICE_COOKIE, quote(notice[:300], safe=""))
        return response

    def set_cookie(self, response: Response, name: str, value: str) -> None:
        secure = self.request.scope["scheme"] == "https"
        response.set_cookie(name, value, path=self.url(), secure=secure, httponly=True, samesite="lax")
