"""New jobs and events: checked, serialized and ready to store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple, Never, TypeVar
from uuid import UUID

from bikesched._base.arguments import MAX_INT, aware, integer, key_of, name_of, optional_key, seconds, wrong_type
from bikesched._base.errors import InvalidArgument
from bikesched._codec.serialization import Codecs
from bikesched._model.ids import new_id
from bikesched._model.typed import ScheduleOptions, TypedJob, WithOptions, event_of, refuse_unknown

EVENT_TTL = timedelta(days=90)
MAX_METADATA = 64 * 1024

P = TypeVar("P")

# No value matches the Callable. It only makes mypy infer P from the job, so that it accepts a mixed list.
Payloads = Iterable[P | WithOptions[P, Any]] | Callable[[P], Never]
ScheduleHook = Callable[[str], Mapping[str, object] | None]

_metadata_codec = Codecs(None, MAX_METADATA).of(Any)


class JobOptions(NamedTuple):
    """All of a new job but its id and payload, in the order of `bikesched_insert_jobs`. None means the default."""

    name: str
    queue: str | None = None
    priority: int | None = None
    delay: float | None = None
    at: datetime | None = None
    attempts: int | None = None
    run_timeout: float | None = None
    idempotency_key: str | None = None
    reference: str | None = None
    group: str | None = None
    unique_key: str | None = None
    debounce: float | None = None
    debounce_limit: float | None = None
    start_within: float | None = None
    metadata: str | None = None
    parent_id: UUID | None = None
    parent_step: str | None = None
    position: int | None = None
    child_mode: str | None = None  # "attached", "detached", or "held": attached, but not yet allowed to start
    recurrence_id: str | None = None
    occurrence: str | None = None

    def as_child(self, parent_id: UUID, step: str, position: int, child_mode: str) -> JobOptions:
        return JobOptions._make((*self[:-6], parent_id, step, position, child_mode, None, None))  # faster than _replace


@dataclass(slots=True)
class NewJobs:
    """Jobs that are stored together or not at all. Parallel lists, as they are sent to SQL as arrays."""

    options: list[JobOptions]
    ids: list[str]
    payloads: list[str]


@dataclass(slots=True)
class JobBatch(NewJobs):
    """Jobs that get their ids and payloads from `prepare`, so that a long list can be serialized in chunks."""

    values: list[object]
    dump: Callable[[object, str], str]
    what: str

    def prepare(self, end: int | None = None) -> None:
        ids, payloads, dump, what = self.ids, self.payloads, self.dump, self.what
        try:
            for value in self.values[len(ids) : end]:
                payloads.append(dump(value, what))
                ids.append(new_id())
        except InvalidArgument as error:
            if ids:
                error.add_note(f"This is payloads[{len(ids)}].")
            raise


class NewEvent(NamedTuple):
    """In the order of `bikesched_insert_events`."""

    id: str
    name: str
    key: str
    payload: str
    idempotency_key: str | None
    reference: str | None
    ttl: float


def _metadata(value: object, name: str) -> str:
    if not isinstance(value, Mapping):
        raise wrong_type(name, "a dict", value)
    return _metadata_codec.dump(dict(value), name)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "queue": name_of,
    "priority": partial(integer, least=-MAX_INT),
    "delay": seconds,
    "at": aware,
    "attempts": integer,
    "run_timeout": partial(seconds, positive=True),
    "idempotency_key": key_of,
    "reference": key_of,
    "group": key_of,
    "unique_key": key_of,
    "debounce": seconds,
    "debounce_limit": seconds,
    "start_within": partial(seconds, positive=True),
    "metadata": _metadata,
}
_TIMINGS = {"delay", "at", "debounce"}


class JobBuilder:
    """Turns the arguments of `schedule` and `publish` into new jobs and events."""

    def __init__(self, codecs: Codecs, known: Callable[[str], TypedJob[Any, Any] | None]) -> None:
        self.codecs = codecs
        self.hooks: list[ScheduleHook] = []
        self._known = known

    def resolve(self, job: object) -> TypedJob[Any, Any] | str:
        """The typed form of a job's name, where this process knows one."""
        if isinstance(job, TypedJob):
            return job
        if not isinstance(job, str):
            raise wrong_type("job", "a TypedJob or a job's name", job)
        return self._known(job) or name_of(job, "job")

    def jobs(
        self,
        job: TypedJob[Any, Any] | str,
        items: Iterable[object],
        options: Mapping[str, Any],
        allowed: Any = ScheduleOptions,
        prepared: int | None = None,
    ) -> JobBatch:
        """With `prepared`, the jobs after that many are left for `JobBatch.prepare`."""
        if isinstance(job, str):
            (defaults, what), dump = _defaults_and_label(job, None, None), self.dumper(Any)
        else:
            (defaults, what), dump = (
                _defaults_and_label(job.name, job.queue, job.priority),
                self.dumper(job.payload_type),
            )
        if self.hooks:
            hooked = {key: value for hook in self.hooks for key, value in (hook(defaults.name) or {}).items()}
            options = _overridden({"metadata": hooked or None}, options)
        shared = _applied(defaults, options, allowed) if options else defaults
        values, chosen = [], []
        for item in items:
            if type(item) is WithOptions:
                if item.name != defaults.name:
                    raise InvalidArgument(f"payloads for job {defaults.name!r} has an item of job {item.name!r}")
                chosen.append(_applied(defaults, _overridden(options, item.options), allowed))
                item = item.payload
            else:
                chosen.append(shared)
            values.append(item)
        jobs = JobBatch(chosen, [], [], values, dump, what)
        jobs.prepare(prepared)
        return jobs

    def event(
        self,
        event: object,
        key: object,
        payload: object,
        idempotency_key: object = None,
        reference: object = None,
        ttl: object = EVENT_TTL,
    ) -> NewEvent:
        typed = event_of(event)
        return NewEvent(
            new_id(),
            typed.name,
            key_of(key, "key"),
            self.dumper(typed.payload_type)(payload, f"the payload of event {typed.name!r}"),
            optional_key(idempotency_key, "idempotency_key"),
            optional_key(reference, "reference"),
            seconds(ttl, "ttl", positive=True),
        )

    def dumper(self, annotation: object) -> Callable[[object, str], str]:
        return self.codecs.dump_untyped if annotation is Any else self.codecs.of(annotation).dump


def many(payloads: object) -> Iterable[object]:
    """Refuse an iterable, such as a str or a dict, that was surely meant as one payload."""
    if isinstance(payloads, str | bytes | Mapping) or hasattr(payloads, "model_dump"):
        raise wrong_type("payloads", "a list or another iterable of payloads", payloads)
    if not isinstance(payloads, Iterable):
        raise wrong_type("payloads", "iterable", payloads)
    return payloads


@lru_cache(maxsize=4096)
def _defaults_and_label(name: str, queue: str | None, priority: int | None) -> tuple[JobOptions, str]:
    return JobOptions(name, queue, priority), f"the payload of job {name!r}"


def _overridden(general: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    if not general:
        return own
    own = {name: value for name, value in own.items() if value is not None}
    merged = {name: value for name, value in general.items() if name not in _TIMINGS or _TIMINGS.isdisjoint(own)} | own
    if general.get("debounce") is not None and "debounce" not in merged and "debounce_limit" not in own:
        merged.pop("debounce_limit", None)  # it goes with the debounce that the item's own timing replaces
    if isinstance(general.get("metadata"), Mapping) and isinstance(own.get("metadata"), Mapping):
        merged["metadata"] = {**general["metadata"], **own["metadata"]}
    return merged


def _applied(defaults: JobOptions, options: Mapping[str, Any], allowed: Any) -> JobOptions:
    refuse_unknown(options, allowed)
    given = {name: _CHECKS[name](value, name) for name, value in options.items() if value is not None}
    if len(timings := _TIMINGS.intersection(given)) > 1:
        raise InvalidArgument(f"{' and '.join(sorted(timings))} cannot be given together")
    if "debounce" in given and "unique_key" not in given:
        raise InvalidArgument("debounce needs a unique_key, which says what calls belong together")
    if "debounce_limit" in given and "debounce" not in given:
        raise InvalidArgument("debounce_limit needs a debounce, whose delay it limits")
    return JobOptions(defaults.name, **{"queue": defaults.queue, "priority": defaults.priority, **given})
