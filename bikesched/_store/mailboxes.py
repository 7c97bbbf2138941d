"""Storing messages, confirming their takes, and what a run asks before it restarts its job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from bikesched._model.mailboxes import NewMessage
from bikesched._store.columns import columns
from bikesched._store.session import Session


class Sent(NamedTuple):
    """What became of a message."""

    id: UUID | None  # an earlier message's, if that has its idempotency key. None if its mailbox is full
    job_id: UUID | None  # the holder of its mailbox, if it can start one


async def insert_messages(
    session: Session, messages: Sequence[NewMessage], history: float | None, resent_for: float | None = None
) -> list[Sent | None]:
    """Gives None for a message that was stored and can start no job.

    For `resent_for` seconds, the same message is recognised even if it has been taken.
    """
    session.gives_way |= any(message.idempotency_key or message.start for message in messages)
    answers: list[Sent | None] = [None] * len(messages)
    for row in await session.call("insert_messages", session.shared, resent_for, history, *columns(messages)):
        answers[row["n"] - 1] = Sent(row["id"], row["job_id"])
    return answers


async def confirm_take(session: Session, job_id: UUID, step: str) -> None:
    """Note that the handler has seen the step's message, which a crash had put in doubt."""
    await session.call("confirm_take", job_id, step)


async def step_with_live_child(session: Session, job_id: UUID, steps: list[str]) -> str | None:
    """One of these steps that has an attached child which has not ended."""
    step: str | None = await session.value("step_with_live_child", job_id, steps)
    return step


async def count_restarts(session: Session, job_ids: list[UUID]) -> dict[UUID, int]:
    """For those of these jobs that have restarted."""
    return {row["id"]: row["restarts"] for row in await session.call("count_restarts", job_ids)}
