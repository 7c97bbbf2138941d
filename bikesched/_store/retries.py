"""Retrying one job by hand, resolving its steps, and previewing a retry."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TypedDict, cast
from uuid import UUID

from bikesched._model.info import StepKind
from bikesched._store.session import Session


class RetryChange(TypedDict):
    """A row of a plan: see functions/retry_plan.sql. The row of a job has only `job_id`, `action` and `reason`."""

    job_id: UUID
    step: str | None
    kind: StepKind
    sequence: int
    action: str
    reason: str
    generation: int
    new_key: bool
    undo_first: bool


async def retry_job(
    session: Session, job_id: UUID, options: Mapping[str, object], call: UUID | None, actor: str | None
) -> list[RetryChange]:
    """Returns the plan, which is empty if there is no such job. Without a `call` it changes nothing."""
    if call is not None:
        session.giving_way()
    return cast(list[RetryChange], await session.call("retry_job", job_id, json.dumps(options), call, actor))
