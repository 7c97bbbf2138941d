"""A node's settings, checked once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from bikesched._base.arguments import name_of, wrong_type
from bikesched._base.errors import InvalidArgument

DEFAULT_MAX_PAYLOAD = 16 * 2**20
MAX_PAYLOAD_CEILING = 256 * 2**20  # PostgreSQL takes no message over 1 GB, and text may grow in it


@dataclass(frozen=True, slots=True)
class Settings:
    """Durations are seconds."""

    schema: str | None
    node_name: str | None
    work: bool
    slots: int
    queues: frozenset[str] | None
    node_timeout: float
    stall_timeout: float | None
    poll_interval: float
    shutdown_timeout: float
    retention: float | None
    failed_retention: float | None
    history: float | None
    statement_timeout: float
    migrate: bool
    transaction_connections: int
    threads: int | None
    processes: int | None
    lingers: bool = True  # see _run/receivers.py. The test harness turns it off


def schema_of(value: object) -> str:
    schema = name_of(value, "schema")
    if len(schema.encode()) > 63:
        raise InvalidArgument("schema must have at most 63 bytes, as PostgreSQL cuts longer names short")
    return schema


def queues_of(value: object) -> frozenset[str]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise wrong_type("queues", 'a list of names, such as ["mail"]', value)
    queues = frozenset(name_of(queue, "each of queues") for queue in value)
    if not queues:
        raise InvalidArgument("queues must not be empty: pass None for all queues, or work=False for none")
    return queues
