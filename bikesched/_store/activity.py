"""Reporting what a node has done with the jobs of each name."""

from __future__ import annotations

import json
from uuid import UUID

from bikesched._store.session import Session


async def report_activity(session: Session, node_id: UUID, reports: list[dict[str, object]]) -> None:
    await session.call("report_activity", node_id, json.dumps(reports, ensure_ascii=False))
