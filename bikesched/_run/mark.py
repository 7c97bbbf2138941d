"""Keeps a changed handler from doing again, or belatedly, what lies behind a job.

A job's *mark* is the waits on which it last suspended or, after a crash or a hand-back, its last recorded step. A
replay is *in the past* until it has reached all of those. Until then it may only read what is recorded, and any other
step parks. If it never gets there, the job is *held*.
"""

from __future__ import annotations

import asyncio
import json
import re
import sys
from collections.abc import Awaitable, Iterable, Sequence

from bikesched._base.errors import BikeschedError, ErrorInfo
from bikesched._model.info import BOOKKEEPING
from bikesched._run.branches import Branches
from bikesched._run.step import RESERVED, UNWINDING, Step
from bikesched._store.steps import StoredStep

MOST_NAMED = 5
CUT_SHORT = ErrorInfo("CutShort", "its handler cancelled it while it ran")
_WAITS = ("sleep", "event", "any_event", "poll", "call", "map", "children")
# The wait that follows an event which did not fit its type. Once the type is mended, only the first wait is reached.
_FURTHER_WAIT = re.compile(f"^{RESERVED}next-[0-9]+:")

WAYS_OUT = (
    "Deploy the earlier handler again, guard the change with job.patched(), give new steps catch_up=True, "
    "or let the job go on with `bikesched jobs accept-changes`"
)


class Mark:
    """The mark of one run.

    Attributes:
        steps: Those that the replay must reach.
        lasting: The mark to go back to if the handler raises or postpones. It will take another way next time, so it
            cannot be held to the steps that led there.
        newest: The last step of such a run. `job.patched()` stays False until the replay has reached that too.
        accepted: An operator has let new steps run in the past.
        ending: How the handler ended in the past, if it did.
    """

    __slots__ = ("_parked", "_reopened", "_unreached", "_withheld", "accepted", "ending", "lasting", "newest", "steps")

    def __init__(self, rows: Sequence[StoredStep]) -> None:
        """`rows` are the handler's own steps, in the order in which they were settled."""
        last = max(rows, key=_sequence)
        marked = [row for row in rows if row["marked"]]
        if last["marked"] is None and not last["after_mark"]:
            marked = _mark_of_version_1(rows)
        self.lasting = self.steps = [row["name"] for row in marked]
        self.accepted = bool(last["changes_accepted"])
        self.newest = None if any(row["state"] == "due" for row in marked) else last["name"]
        self.ending: str | None = None
        self._withheld = set(self.steps)
        # After several retries, the order of the writes no longer says which reopened step the handler comes to first.
        retried = len(marked) == 1 and _was_reopened(marked[0]) and not last["after_mark"]
        self._reopened = {row["name"] for row in rows if _was_reopened(row)} if retried else set()
        if last["after_mark"]:
            self.steps = [last["name"]]
            # Steps that ended later may cancel the branch of the last one, so it gets to go first.
            self._withheld = {row["name"] for row in rows[rows.index(last) :]}
        self._unreached = {_FURTHER_WAIT.sub("", name) for name in self.steps}
        self._parked: dict[asyncio.Future[None], Step] = {}

    @classmethod
    def of(cls, rows: Iterable[StoredStep]) -> Mark | None:
        """None if the handler has recorded nothing."""
        own = [row for row in rows if _can_be_marked(row)]
        return cls(own) if own else None

    @property
    def ahead(self) -> bool:
        """Whether the replay is in the past."""
        return bool(self._unreached)

    @property
    def holds(self) -> bool:
        """Whether the job would be held if the replay got no further."""
        return self.ahead and not self.accepted

    @property
    def awaits_timeout(self) -> bool:
        """Whether a step is parked that the handler once cancelled, and so may cancel again."""
        return any(step.state == "due" and _was_cut_short(step.error) for step in self._waiting())

    async def pass_or_park(self, step: Step, branches: Branches) -> None:
        """The replay has come to this step in the past. Returns when it may go on with it.

        Marked steps park too until all are reached. That is how the job stood when it was suspended, and it keeps the
        winner of a race from cancelling a branch that has yet to reach its wait.
        """
        self._unreached.discard(step.name)
        if step.name in self._reopened:
            self._unreached.clear()
        if step.name in self.lasting and not isinstance(sys.exception(), BikeschedError | None):
            self.lasting = []  # it waited while handling an error, which its next attempt may not meet
        if not self._unreached:
            if self._resume(self._parked):
                await asyncio.sleep(0)  # those that came earlier go first
        elif not self.accepted and (not step.settled or step.name in self._withheld):
            resumed = asyncio.get_running_loop().create_future()
            self._parked[resumed] = step
            await branches.park(None, resumed)

    def release_settled(self) -> bool:
        """Hand over the outcomes that were withheld, as the rest of the mark may now lie behind one of them."""
        return self._resume([resumed for resumed, step in self._parked.items() if step.settled])

    async def follow(self, handler: Awaitable[object]) -> object:
        """Await the handler, and note how it ends."""
        try:
            value = await handler
        except Exception as error:
            self.ending = f"raises {ErrorInfo.of(error)!s:.200}" if self.ahead else None
            raise
        self.ending = "returns"
        return value

    def divergence(self) -> str:
        """Why the job is held."""
        causes = []
        if new := [step.name for step in self._waiting() if step.name not in self.steps]:
            causes.append(f"comes to {_listed(new)}, which this job has not done,")
        if self.ending is not None:
            causes.append(self.ending)
        what = " and ".join(causes) or "stops"
        return f"the handler {what} before it reaches {_listed(sorted(self._unreached))}, where the job had got to"

    def _waiting(self) -> list[Step]:
        return [step for resumed, step in self._parked.items() if not resumed.done()]

    def _resume(self, futures: Iterable[asyncio.Future[None]]) -> bool:
        pending = [future for future in futures if not future.done()]
        for future in pending:
            future.set_result(None)
        return bool(pending)


def _was_cut_short(error: str | None) -> bool:
    return error is not None and json.loads(error)["type"] == CUT_SHORT.type


def _can_be_marked(row: StoredStep) -> bool:
    if row["name"].startswith(UNWINDING) or row["kind"] in ("failure_handler", *BOOKKEEPING):
        return False
    return bool(row["marked"]) or row["state"] != "due" or not _was_cut_short(row["error"])


def _was_reopened(row: StoredStep) -> bool:
    return row["state"] == "due" and not row["attempts"] and row["error"] is None


def _sequence(row: StoredStep) -> int:
    return row["sequence"]


def _mark_of_version_1(rows: Sequence[StoredStep]) -> list[StoredStep]:
    """Version 1 stored no mark. Take the first step that a retry has reopened, or else the last wait."""
    if reopened := [row for row in rows if _was_reopened(row) and row["generation"]]:
        return [min(reopened, key=_sequence)]
    waits = [row for row in rows if row["kind"] in _WAITS or row["state"] in ("waiting", "due")]
    return [max(waits, key=_sequence)] if waits else []


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return f"step{'s' * (len(names) > 1)} {', '.join(map(repr, names[:MOST_NAMED]))}{more}"
