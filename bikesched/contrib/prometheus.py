"""Prometheus metrics: what this process does, and how deep and old each queue is."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from bikesched import (
    Bikesched,
    BikeschedError,
    EventPublished,
    GroupBacklog,
    ItemsEmitted,
    JobScheduled,
    LimitInfo,
    MailboxInfo,
    MessageSent,
    MissingExtra,
    Observation,
    QueueInfo,
    RunEnded,
    RunStarted,
    StepEnded,
)
from bikesched._app import bridge
from bikesched._app.client import Client
from bikesched._base.retries import error_text
from bikesched._base.tasks import running_loop

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ImportError:
    raise MissingExtra("bikesched.contrib.prometheus", "prometheus") from None

__all__ = ["QueueCollector", "instrument"]

M = TypeVar("M")

logger = logging.getLogger("bikesched")

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
MAX_SERIES = 1000  # For each metric. Job and queue names may come from data, and so be unbounded.
OTHER = "(other)"
LARGEST_BATCH = 1000
LARGEST_GROUPS = 10
OLDEST_MAILBOX_KEYS = 20  # Each may have 100,000 messages to count.
SCRAPE_TIMEOUT = 2.0
ON_LOOP_TIMEOUT = 0.25  # Shorter, because a scrape on an event loop blocks that loop.


def instrument(bikesched: Bikesched, registry: CollectorRegistry = REGISTRY) -> QueueCollector:
    """Keep the `bikesched_*` metrics in the registry. Returns the collector of the queues' gauges."""
    queues = QueueCollector(bikesched)
    registry.register(queues)
    bikesched.observe(_ProcessMetrics(registry).observe)
    return queues


class _Series(dict[tuple[str, ...], M], Generic[M]):
    """A metric's children by their labels. Past `MAX_SERIES`, new names and queues are counted together."""

    def __init__(self, labelled: Callable[..., M], unbounded: int) -> None:
        self._labelled = labelled
        self._unbounded = unbounded  # How many of the leading labels can have any value.

    def __missing__(self, labels: tuple[str, ...]) -> M:
        if len(self) >= MAX_SERIES:
            labels = (OTHER,) * self._unbounded + labels[self._unbounded :]
        return self.setdefault(labels, self._labelled(*labels))


class _ProcessMetrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._pending: list[Observation] = []
        self._lock = threading.Lock()
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> _Series[Counter]:
            metric = Counter(name, meaning, labels, "bikesched", registry=registry)
            return _Series(metric.labels, len(set(labels) - {"outcome"}))

        def histogram(name: str, meaning: str) -> _Series[Histogram]:
            metric = Histogram(name, meaning, ("name", "queue"), "bikesched", registry=registry, buckets=BUCKETS)
            return _Series(metric.labels, 2)

        self._scheduled = counter("scheduled", "Jobs scheduled by this process", "name")
        self._events = counter("events", "Events published by this process", "name")
        self._messages = counter("messages", "Messages sent by this process", "mailbox")
        self._claims = counter("claims", "Runs started", "name", "queue")
        self._attempts = counter("attempts", "Runs ended, by outcome", "name", "queue", "outcome")
        self._steps = counter("steps", "Attempts of steps, by their job's name", "name", "outcome")
        self._items = counter("stream_items", "Items emitted, by their job's name", "name", "stream")
        self._queue_delay = histogram("queue_delay_seconds", "From when a job was due to its claim")
        self._run_time = histogram("run_seconds", "How long one run of a handler took")

    def collect(self) -> Iterable[Metric]:
        """Registered before the metrics, so that a scrape finds them up to date."""
        self._count_pending()
        return ()

    def observe(self, record: Observation) -> None:
        """Count once for each iteration of the event loop. Counting each record would cost a fifth of a quick job."""
        self._pending.append(record)
        if len(self._pending) % LARGEST_BATCH == 1:
            asyncio.get_running_loop().call_soon(self._count_pending)

    def _count_pending(self) -> None:
        with self._lock:  # Scrapes and the blocking face run on other threads.
            while records := self._pending[:]:
                del self._pending[: len(records)]
                self._count(records)

    def _count(self, records: list[Observation]) -> None:
        delays: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        run_times: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
        others: defaultdict[Counter, int] = defaultdict(int)
        for record in records:
            if type(record) is RunStarted:
                delays[record.name, record.queue].append(record.queue_delay)
            elif type(record) is RunEnded:
                run_times[record.name, record.queue, record.outcome].append(record.run_time)
            elif type(record) is StepEnded:
                others[self._steps[record.name, "succeeded" if record.exception is None else "failed"]] += 1
            elif type(record) is ItemsEmitted:
                others[self._items[record.name, record.stream]] += record.count
            elif type(record) is JobScheduled:
                others[self._scheduled[record.name,]] += 1
            elif type(record) is EventPublished:
                others[self._events[record.name,]] += 1
            elif type(record) is MessageSent:
                others[self._messages[record.mailbox,]] += 1
        for (name, queue), seconds in delays.items():
            self._claims[name, queue].inc(len(seconds))
            _observe_all(self._queue_delay[name, queue], seconds)
        for (name, queue, outcome), seconds in run_times.items():
            self._attempts[name, queue, outcome].inc(len(seconds))
            _observe_all(self._run_time[name, queue], seconds)
        for counter, count in others.items():
            counter.inc(count)


def _observe_all(histogram: Histogram, values: list[float]) -> None:
    for value in values:
        histogram.observe(value)


class _Reading(NamedTuple):
    queues: Sequence[QueueInfo] = ()
    groups: Sequence[GroupBacklog] = ()
    limits: Sequence[LimitInfo] = ()
    mailboxes: Sequence[MailboxInfo] = ()


async def _read_backlog(bikesched: Client) -> _Reading:
    admin = bikesched.admin
    return _Reading(
        await admin.queues(),
        await admin.groups(limit=LARGEST_GROUPS),
        await admin.limits(),
        await admin.mailboxes(limit=OLDEST_MAILBOX_KEYS),
    )


class QueueCollector(Collector):
    """Backlogs, unread messages and the use of limits, read at each scrape. Left out while that fails.

    A scrape on an event loop uses a separate connection, and waits a quarter of a second at most.
    If the query takes longer, the scrape reports the previous values.
    """

    def __init__(self, bikesched: Bikesched) -> None:
        self._bikesched = bikesched
        self._reading = _Reading()
        self._reader: threading.Thread | None = None
        self._read_began = 0.0
        self._lock = threading.Lock()

    def describe(self) -> Iterator[GaugeMetricFamily]:
        """Name the gauges. Without this, the registry would scrape at once to learn their names."""
        return _gauges(_Reading())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Read the queues. The registry calls this at each scrape."""
        on_a_loop = running_loop() is not None
        with self._lock:
            if (reader := self._reader) is None or not reader.is_alive():
                reader = threading.Thread(target=self._read, args=[on_a_loop], name="bikesched-metrics", daemon=True)
                self._reader, self._read_began = reader, time.monotonic()
                reader.start()
        # The timeout runs from the start of the query, so that a hung database delays only the first scrape.
        reader.join(self._read_began + (ON_LOOP_TIMEOUT if on_a_loop else SCRAPE_TIMEOUT) - time.monotonic())
        hangs = reader.is_alive() and time.monotonic() - self._read_began >= SCRAPE_TIMEOUT
        return _gauges(_Reading() if hangs else self._reading)

    def _read(self, on_a_loop: bool) -> None:
        call = bridge.call_off_node_loop if on_a_loop else bridge.call
        try:
            self._reading = call(self._bikesched, _read_backlog)
        except BikeschedError as error:
            self._reading = _Reading()
            logger.warning("cannot read the queues for Prometheus: %s", error_text(error))


def _gauges(reading: _Reading) -> Iterator[GaugeMetricFamily]:
    yield from _queue_gauges(reading.queues)
    yield from _limit_gauges(reading.limits)
    yield _unread_gauge(reading.mailboxes)
    labels = ["name", "group"]
    depth = GaugeMetricFamily("bikesched_group_depth", "Due jobs of the largest groups", labels=labels)
    age = GaugeMetricFamily("bikesched_group_age_seconds", "For how long their oldest has been due", labels=labels)
    for part in reading.groups:
        depth.add_metric([part.name, part.group], part.due)
        age.add_metric([part.name, part.group], part.oldest_due_age)
    yield from (depth, age)


def _unread_gauge(keys: Sequence[MailboxInfo]) -> GaugeMetricFamily:
    meaning = "Unread messages of the keys that have waited longest"
    gauge = GaugeMetricFamily("bikesched_mailbox_unread", meaning, labels=["mailbox"])
    for name in sorted({key.name for key in keys}):
        gauge.add_metric([name], sum(key.unread for key in keys if key.name == name))
    return gauge


def _limit_gauges(limits: Sequence[LimitInfo]) -> Iterator[GaugeMetricFamily]:
    """Keys are not used as labels. A limit with keys gives the value of its fullest copy, and the waiters of all."""
    readings: dict[tuple[str, str], Callable[[LimitInfo], float | None]] = {
        ("rate", "What the rate allows in a window"): lambda limit: limit.rate_count,
        ("rate_used", "What the present window has taken"): lambda limit: limit.used,
        ("concurrency", "How many places the limit has"): lambda limit: limit.concurrency,
        ("running", "How many of them are taken"): lambda limit: limit.running,
        ("waiting", "Steps, or a handler's due jobs, that wait"): lambda limit: limit.waiting,
        ("wait_seconds", "For how long the first of them has"): lambda limit: limit.longest_wait or 0,
        ("paused", "1 while a RetryAfter has paused the limit"): lambda limit: limit.paused_until is not None,
    }
    for (name, meaning), read in readings.items():
        values: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for limit in limits:
            if (value := read(limit)) is not None:
                values[limit.kind, limit.name].append(value)
        gauge = GaugeMetricFamily(f"bikesched_limit_{name}", meaning, labels=["kind", "name"])
        for labels, of_copies in values.items():
            gauge.add_metric(labels, sum(of_copies) if name == "waiting" else max(of_copies))
        yield gauge


def _queue_gauges(queues: Sequence[QueueInfo]) -> Iterator[GaugeMetricFamily]:
    readings: dict[tuple[str, str], Callable[[QueueInfo], float]] = {
        ("depth", "Jobs that are due and have not started"): lambda queue: queue.due,
        ("age_seconds", "For how long the oldest of them has been due"): lambda queue: queue.oldest_due_age or 0,
        ("running", "Jobs that are running, on all nodes"): lambda queue: queue.running,
        ("held", "Jobs that are held because their handlers have changed"): lambda queue: queue.held,
        ("paused", "1 while the queue is paused"): lambda queue: queue.paused,
    }
    deepest = sorted(queues, key=lambda queue: -queue.due)[:MAX_SERIES]
    for (name, meaning), read in readings.items():
        gauge = GaugeMetricFamily(f"bikesched_queue_{name}", meaning, labels=["queue"])
        for queue in deepest:
            gauge.add_metric([queue.name], read(queue))
        yield gauge
