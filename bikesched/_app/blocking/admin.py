"""What `bikesched.sync.admin` is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from bikesched._app.admin.admin import Admin
from bikesched._app.blocking.wrapper import BlockingWrapper, blocking
from bikesched._model.streams import Item, Retracted, Stream


class BlockingAdmin(BlockingWrapper[Admin]):
    """An `Admin` whose methods block."""

    def follow(
        self, job_id: UUID | str, stream: Stream[Any] | str, *, after: str | None = None
    ) -> Iterator[Item[str] | Retracted]:
        """As `Admin.follow`."""
        return self._iterate(lambda admin: admin.follow(job_id, stream, after=after))

    now = blocking(Admin.now)
    streams = blocking(Admin.streams)
    jobs = blocking(Admin.jobs)
    job = blocking(Admin.job)
    history = blocking(Admin.history)
    counts = blocking(Admin.counts)
    suggest = blocking(Admin.suggest)
    failures = blocking(Admin.failures)
    held = blocking(Admin.held)
    nodes = blocking(Admin.nodes)
    queues = blocking(Admin.queues)
    groups = blocking(Admin.groups)
    limits = blocking(Admin.limits)
    resume_limit = blocking(Admin.resume_limit)
    recurring = blocking(Admin.recurring)
    events = blocking(Admin.events)
    mailboxes = blocking(Admin.mailboxes)
    messages = blocking(Admin.messages)
    activity = blocking(Admin.activity)
    search = blocking(Admin.search)
    attempts = blocking(Admin.attempts)
    known = blocking(Admin.known)
    audit = blocking(Admin.audit)
    statistics = blocking(Admin.statistics)
    attention = blocking(Admin.attention)
    retry = blocking(Admin.retry)
    preview_retry = blocking(Admin.preview_retry)
    resolve = blocking(Admin.resolve)
    select = blocking(Admin.select)
    schedule = blocking(Admin.schedule)
    publish = blocking(Admin.publish)
    send = blocking(Admin.send)
    discard = blocking(Admin.discard)
    redeliver = blocking(Admin.redeliver)
    cancel = blocking(Admin.cancel)
    run_now = blocking(Admin.run_now)
    accept_changes = blocking(Admin.accept_changes)
    delete = blocking(Admin.delete)
    reencrypt = blocking(Admin.reencrypt)
