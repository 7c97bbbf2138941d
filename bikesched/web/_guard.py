"""What every request passes through: authentication, CSRF checks, and error pages."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from bikesched import DatabaseError, InvalidArgument, JobNotFound, UsageError, WrongType
from bikesched.web._auth import Access, Auth, BasicAuth, TokenAuth, same_secret
from bikesched.web._context import RequestContext, Site

logger = logging.getLogger("bikesched")

View = Callable[[RequestContext], Awaitable[Response]]

MAX_FORM = 2**20
MAX_FORM_SHOWN_AGAIN = 8 * MAX_FORM


def guarded(site: Site, auth: Auth, view: View, for_operators: bool) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        context = RequestContext(site, request, await _access_of(auth, request))
        if context.access is None:
            response = await _unauthorized(context, auth)
        elif isinstance(auth, TokenAuth) and "token" in context.query:
            response = RedirectResponse(context.here(token=None), 303)  # takes the token out of the address bar
            context.set_cookie(response, auth.cookie, auth.token)
        else:
            response = await _run_view(context, view, for_operators)
        return response

    return endpoint


async def _access_of(auth: Auth, request: Request) -> Access | None:
    access = await answer if inspect.isawaitable(answer := auth(request)) else answer
    if not isinstance(access, Access | None):
        raise WrongType(f"auth must return an Access or None, not {type(access).__name__}")
    return access


async def _unauthorized(context: RequestContext, auth: Auth) -> Response:
    if context.request.method == "POST":  # a sign-in may expire while a form is filled in
        with suppress(HTTPException, InvalidArgument):
            await _read_form(context, MAX_FORM)
    advice = "Open the link with the token that was printed when this UI started."
    response = _problem(context, 401, advice if isinstance(auth, TokenAuth) else "Sign in to see this page.")
    if isinstance(auth, BasicAuth):
        response.headers["WWW-Authenticate"] = 'Basic realm="bikesched", charset="UTF-8"'
    return response


async def _run_view(context: RequestContext, view: View, for_operators: bool) -> Response:
    try:
        if for_operators and not (context.access and context.access.operate):
            raise HTTPException(403, "You may look, but not change anything.")
        for name in context.query:
            if len(context.request.query_params.getlist(name)) > 1:
                raise InvalidArgument(f"{name[:50]} is given more than once")
        if context.request.method == "POST" and for_operators:
            await _read_form(context, MAX_FORM_SHOWN_AGAIN)
            if not same_secret(context.form.get("csrf", ""), context.csrf):
                raise HTTPException(403, "That form has expired, and nothing was changed. Try again.")
            context.site.overview_cache.clear()
        return await view(context)
    except HTTPException as error:
        return _problem(context, error.status_code, error.detail)
    except InvalidArgument as error:
        return _problem(context, 400, str(error))
    except JobNotFound as error:
        return _problem(context, 404, f"{error}. It may have been deleted.")
    except (DatabaseError, UsageError) as error:
        return _problem(context, 503, str(error))
    except Exception:
        if not context.form:
            raise
        logger.exception("the web UI could not handle a form")
        return _problem(context, 500, "An unexpected error occurred. The server's log has the details.")


async def _read_form(context: RequestContext, read_up_to: int) -> None:
    """Set `context.form`, even if the form is somewhat too large, so that the error page can show it again."""
    _check_origin(context.request)
    too_large = HTTPException(413, f"The form is larger than the limit of {MAX_FORM:,} bytes.")
    body = bytearray()
    async for chunk in context.request.stream():
        body += chunk
        if len(body) > read_up_to:
            raise too_large
    try:
        context.form = dict(parse_qsl(body.decode(), errors="strict"))
    except UnicodeDecodeError:
        raise InvalidArgument("the form must be sent as UTF-8") from None
    if len(body) > MAX_FORM:
        raise too_large


def _check_origin(request: Request) -> None:
    """The CSRF token alone is not enough: a neighbouring subdomain or port can set our cookie."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:  # browsers send that header only over HTTPS and to loopback
        hosts = headers.get("host"), headers.get("x-forwarded-host")
        ours = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not ours:
        raise HTTPException(403, "That form did not come from this site.")


def _problem(context: RequestContext, status: int, message: str) -> Response:
    """The error page. It needs no database, and shows the form again, so that no typed text is lost."""
    return context.render("problem", status, None, code=status, message=message, entered=context.form)
