"""The instances under test that share one database, and so one clock."""

from __future__ import annotations

from bikesched import Bikesched, UsageError
from bikesched._app.internal import lifecycle_of
from bikesched._node.node import Node
from bikesched._store.lanes import LaneKey


class Fleet:
    """Every question is about the members' nodes, so a member that is stopped is ignored."""

    def __init__(self) -> None:
        self.members: list[Bikesched] = []

    @property
    def busy(self) -> bool:
        """Whether a node is running, claiming or finishing a job."""
        return not all(node.idle for node in self._nodes())

    @property
    def awaits_pending_job(self) -> bool:
        """Whether a caller is waiting for the result of a job that is not running."""
        nodes = self._nodes()
        running = {job_id for node in nodes for job_id in node.running_jobs()}
        return any(job_id not in running for node in nodes for job_id in node.awaited_jobs())

    @property
    def handler_names(self) -> list[str]:
        return [name for node in self._nodes() for name in node.context.handlers]

    def takes(self, lane: LaneKey) -> bool:
        return any(node.takes(lane) for node in self._nodes())

    def wake(self) -> None:
        """Make the nodes poll, so that they notice that the clock has moved."""
        nodes = self._nodes()
        if not any(node.works for node in nodes):
            raise UsageError("the harness's Bikesched has been stopped, so no job can run: await bikesched.start()")
        for node in nodes:
            node.wake()

    def _nodes(self) -> list[Node]:
        return [node for member in self.members if (node := lifecycle_of(member).node_if_started()) is not None]
