"""The routes."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from bikesched import Bikesched
from bikesched._base import arguments as check
from bikesched.web import _controls as controls
from bikesched.web import _job_actions as job_actions
from bikesched.web import _mailboxes as mailboxes
from bikesched.web import _new_work as new_work
from bikesched.web import _pages as pages
from bikesched.web._auth import Auth
from bikesched.web._context import Site
from bikesched.web._guard import View, guarded
from bikesched.web._mounting import mounted
from bikesched.web._overview import OverviewCache


def admin_app(bikesched: Bikesched, *, auth: Auth, show_payloads: bool = False) -> Starlette:
    """The web UI, to mount under any prefix. `bikesched` must be started on the event loop that serves it.

    Args:
        auth: `BasicAuth`, `TokenAuth`, or an async function from a Starlette request to `Access`, or to None to refuse.
        show_payloads: Show the payloads of jobs and events, results and metadata, to every authenticated user.
    """
    if not isinstance(bikesched, Bikesched):
        raise check.wrong_type("bikesched", "a Bikesched", bikesched)
    if not callable(auth):
        raise check.wrong_type("auth", "BasicAuth, TokenAuth or an async function that returns Access or None", auth)
    site = Site(bikesched, check.flag(show_payloads, "show_payloads"), OverviewCache(bikesched))

    def page(path: str, view: View, for_operators: bool = False) -> Route:
        return Route(path, guarded(site, auth, view, for_operators))

    def change(path: str, view: View) -> Route:
        return Route(path, guarded(site, auth, view, for_operators=True), methods=["POST"])

    return Starlette(
        middleware=[Middleware(mounted)],
        routes=[
            page("/", pages.overview),
            page("/names", pages.names),
            page("/name", pages.name),
            page("/jobs", pages.jobs),
            page("/jobs/{id}", pages.job),
            page("/failures", pages.failures),
            page("/events", pages.events),
            page("/mailboxes", mailboxes.mailboxes),
            page("/mailbox", mailboxes.mailbox),
            page("/queues", pages.queues),
            page("/recurring", pages.recurring),
            page("/nodes", pages.nodes),
            page("/audit", pages.audit),
            page("/confirm/{action}", job_actions.confirm, for_operators=True),
            page("/jobs/{id}/retry", job_actions.retry_form, for_operators=True),
            page("/jobs/{id}/resolve", job_actions.resolve_form, for_operators=True),
            page("/queues/pause", controls.pause_form, for_operators=True),
            page("/schedule", new_work.schedule_form, for_operators=True),
            page("/publish", new_work.publish_form, for_operators=True),
            page("/send", mailboxes.send_form, for_operators=True),
            change("/jobs/{action}", job_actions.on_jobs),
            change("/jobs/{id}/resolve", job_actions.resolve),
            change("/queues/pause", controls.pause_queue),
            change("/queues/resume", controls.resume_queue),
            change("/recurring/{action}", controls.on_recurrence),
            change("/schedule", new_work.schedule),
            change("/publish", new_work.publish),
            change("/send", mailboxes.send),
            change("/mailbox/discard", mailboxes.discard),
            change("/mailbox/redeliver", mailboxes.redeliver),
            Mount("/static", StaticFiles(packages=[("bikesched.web", "static")])),
            page("/{anything:path}", pages.not_found),
        ],
    )
