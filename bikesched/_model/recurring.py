"""A recurring job: what is declared of it, and what can be read about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, get_args
from uuid import UUID

from bikesched._base.arguments import aware, optional_integer
from bikesched._base.errors import MAX_MESSAGE, InvalidArgument, storable
from bikesched._codec.serialization import Codec
from bikesched._model.info import JobState
from bikesched._model.new_jobs import JobBuilder, JobOptions
from bikesched._model.typed import OccurrenceOptions, TypedJob
from bikesched._recurrence.rules import FixedDelay, Recurrence
from bikesched._recurrence.stored import dump_recurrence, load_recurrence
from bikesched._recurrence.ticks import Missed, next_due

RecurringState = Literal["active", "paused", "finished", "dormant"]


@dataclass(frozen=True, slots=True)
class RecurringInfo:
    """A recurrence at one moment.

    Attributes:
        name: Its job's name.
        queue: Its jobs' queue. None: whichever their handler names.
        rule: Its rule, as readable text.
        state: `finished` when no time is left; `dormant` if it came from a handler, and no live node declares it.
        declared: It comes from a handler's decorator.
        next_at: When it is due next, which may be past while it is paused or dormant, or an occurrence is live.
        upcoming: `next_at` and up to four more. Only the first, for `FixedDelay` or a rule unknown to this process.
            Empty while it is paused or dormant.
        count: How many occurrences it has had.
        job_id: The occurrence that is live.
        last_state: How its newest occurrence that has ended did, while that job is kept.
        changed_by: Who last changed what is declared, at `changed_at`: an actor, or the node that declares it.
        paused_by: Who paused it, at `paused_at`. None unless it is paused.
        error: Why a node could not plan it. It is cleared once one can.
    """

    id: str
    name: str
    queue: str | None
    rule: str
    missed: Missed
    state: RecurringState
    paused: bool
    declared: bool
    next_at: datetime | None
    upcoming: tuple[datetime, ...]
    last_due_at: datetime | None
    count: int
    limit: int | None
    until: datetime | None
    job_id: UUID | None
    last_job_id: UUID | None
    error: str | None
    last_state: JobState | None
    changed_by: str | None
    changed_at: datetime | None
    paused_by: str | None
    paused_at: datetime | None


@dataclass(frozen=True, slots=True)
class Timing:
    """When a recurring job runs, checked and ready to store."""

    recurrence: Recurrence  # read back from `rule`, as nodes will read it
    rule: str
    missed: Missed
    first_at: datetime | None
    until: datetime | None
    limit: int | None

    @classmethod
    def take(cls, recurrence: Recurrence, options: dict[str, Any]) -> Timing:
        """Removes the `TimingOptions` from `options`."""
        rule, missed = dump_recurrence(recurrence), options.pop("missed", "once")
        first_at, until, limit = (options.pop(name, None) for name in ("first_at", "until", "limit"))
        if missed not in get_args(Missed):
            raise InvalidArgument(f"missed must be 'skip', 'once' or 'all', not {missed!r:.100}")
        first = None if first_at is None else aware(first_at, "first_at")
        last = None if until is None else aware(until, "until")
        if first and last and first > last:
            raise InvalidArgument("until must not be before first_at")
        _check_rule(rule)
        return cls(load_recurrence(rule), rule, missed, first, last, optional_integer(limit, "limit"))


@lru_cache(maxsize=1024)
def _check_rule(rule: str) -> None:
    """Run the rule once, so that a faulty one raises when it is declared and not during a write."""
    next_due(load_recurrence(rule), datetime.now(UTC))


@dataclass(frozen=True, slots=True)
class NewRecurrence:
    id: str
    timing: Timing
    payload: str
    options: JobOptions
    codec: Codec | None  # of the payload, if a serializer of the user's own may write another text each time
    actor: str | None = None  # None for one that a handler declares

    @classmethod
    def build(
        cls, builder: JobBuilder, id: str, timing: Timing, job: object, payload: object, options: Mapping[str, Any]
    ) -> NewRecurrence:
        # Skip the hooks: they add the current request's context, which does not apply to later occurrences.
        codecs, resolved = builder.codecs, builder.resolve(job)
        jobs = JobBuilder(codecs, lambda _: None).jobs(resolved, [payload], options, OccurrenceOptions)
        codec = codecs.of(resolved.payload_type if isinstance(resolved, TypedJob) else Any)
        return cls(id, timing, jobs.payloads[0], jobs.options[0], codec if codecs.texts.conceals else None)

    def row(self, next_at: datetime | None) -> dict[str, object]:
        """A row of bikesched_recurrences, as it would be if it were new."""
        timing, rule = self.timing, self.timing.recurrence
        return self.options._asdict() | {
            "id": self.id,
            "payload": self.payload,
            "group_key": self.options.group,
            "rule": timing.rule,
            "description": storable(str(rule), MAX_MESSAGE),
            "delay": rule.delay.total_seconds() if isinstance(rule, FixedDelay) else None,
            "missed": timing.missed,
            "first_at": timing.first_at,
            "until": timing.until,
            "max_count": timing.limit,
            "next_at": next_at,
            "deleted": False,
            "changed_by": self.actor,
        }


def upcoming(info: RecurringInfo, rule: str, remaining: int | None) -> tuple[datetime, ...]:
    if info.next_at is None or info.state != "active":
        return ()
    times = [info.next_at]
    try:
        recurrence = load_recurrence(rule)
        while len(times) < min(5, remaining or 5) and not isinstance(recurrence, FixedDelay):
            following = next_due(recurrence, times[-1])
            if following is None or (info.until and following > info.until):
                break
            times.append(following)
    except Exception:  # a faulty rule, or one that only the nodes have imported. They report it in `error`
        return (info.next_at,)
    return tuple(times)
