"""Noticing that all of a node's slots wait for other jobs, which may need one of those slots."""

from __future__ import annotations

import logging
import time
from collections.abc import Container
from uuid import UUID

from bikesched._run.node_context import NodeContext

logger = logging.getLogger("bikesched")

REPORT_AFTER = 5.0  # seconds


class WaitingSlots:
    """The slots are not lent, because the node could then claim a whole backlog of jobs that wait."""

    def __init__(self, context: NodeContext, slots: int, runs: Container[UUID]) -> None:
        self._waits = context.handle_waits
        self._slots = slots
        self._runs = runs
        self._logged = False

    def problem(self) -> str | None:
        began_by, waits = time.monotonic() - REPORT_AFTER, self._waits.copy().values()
        awaited = {job: other for job, other, since in waits if since <= began_by and job in self._runs}
        if len(awaited) < self._slots:
            return None
        job, other = next(iter(awaited.items()))
        return (
            f"every slot of this node is held by a job that waits for another through its handle, as {job} does for "
            f"{other}. Those may never get a slot. Use job.call(), job.map() or job.spawn(), whose waits hold none"
        )

    def log_if_new(self) -> None:
        if (problem := self.problem()) and not self._logged:
            logger.warning("%s", problem)
        self._logged = problem is not None
