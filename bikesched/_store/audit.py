"""Adding to the audit list, for the actions whose own SQL does not."""

from __future__ import annotations

from collections.abc import Mapping
from uuid import UUID

from bikesched._model.audit import AuditKind, Call
from bikesched._store.admin import to_json
from bikesched._store.jobs import JobStore


async def record_action(
    store: JobStore, call: Call, action: str, kind: AuditKind, subject: str, detail: Mapping[str, object], *jobs: UUID
) -> None:
    arguments = *call, action, kind, subject, to_json(detail), None, len(jobs) or 1, jobs[:100]
    await store.run(lambda session: session.call("record_action", *arguments))


async def is_recorded(store: JobStore, call: Call) -> bool:
    return bool(await store.run(lambda session: session.value("is_recorded", call.id)))
