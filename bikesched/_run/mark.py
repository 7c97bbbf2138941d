"""Keeps a changed handler from doing again, or belatedly, what lies behind a job.

A job's *mark* is the waits on which it last suspended or, after a crash or a hand-back, its last recorded step. A
replay is *in the past* until it has come to all of these:

1. The marked steps.
2. The steps that other branches had finished or begun by then. The marked steps give no outcome meanwhile, so a new
   step that turns up cannot follow from them.
3. If the code has changed since a run raised or postponed, the steps with which that run ended.
4. If the code has changed since the job ended, the steps that a retry by hand has kept.

In the past it may only read what is recorded, and a new step parks. If it gets no further, the job is *held*.
"""

from __future__ import annotations

import asyncio
import math
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from operator import itemgetter

from pydantic_core import from_json

from bikesched._base.errors import ErrorInfo
from bikesched._model.info import BOOKKEEPING
from bikesched._model.shared_limits import may_recur
from bikesched._run.branches import LOOP_TURNS, Branches
from bikesched._run.mark_detail import MarkDetail, UnfinishedRun
from bikesched._run.step import RESERVED, UNWINDING, Step
from bikesched._store.steps import StoredStep

MOST_NAMED = 5
CUT_SHORT = ErrorInfo("CutShort", "it was cancelled while it ran")
_WAITS = ("sleep", "event", "any_event", "poll", "call", "map", "children")
# The wait that follows an event which did not fit its type. Once the type is mended, only the first wait is reached.
_FURTHER_WAIT = re.compile(f"^{RESERVED}next-[0-9]+:")
_NEVER_MARKED = ("failure_handler", *BOOKKEEPING)
_sequence: Callable[[StoredStep], int] = itemgetter("sequence")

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
        kept: The steps that a retry by hand has kept. `job.patched()` waits for those as well.
        accepted: An operator has let new steps run in the past.
        ending: How the handler ended in the past, if it did.
        detail: What was stored with the mark.
        interrupted: Steps were recorded by a run that then crashed or was handed back.
        ahead: The replay is in the past.
        withholding: The marked steps give no outcome yet.
    """

    __slots__ = (
        "_beside",
        "_complete",
        "_parked",
        "_reopened",
        "_unfinished",
        "_unreached",
        "_withheld",
        "accepted",
        "ahead",
        "detail",
        "ending",
        "interrupted",
        "kept",
        "lasting",
        "newest",
        "steps",
        "withholding",
    )

    def __init__(self, rows: Sequence[StoredStep], code: Callable[[], str]) -> None:
        """`rows` are the handler's own steps, in the order in which they were settled. `code` is its fingerprint."""
        last = max(rows, key=_sequence)
        marked = [row for row in rows if row["marked"]]
        self.detail: MarkDetail = from_json(last["mark_detail"]) if last["mark_detail"] else {}
        if last["marked"] is None and not last["after_mark"]:
            marked = _mark_of_version_1(rows)
            self.detail = {"set_by": "retry"}  # the guess says nothing about other branches
        self.lasting = self.steps = [row["name"] for row in marked]
        self.accepted = bool(last["changes_accepted"])
        self.interrupted = last["after_mark"]
        self.newest = None if "due" in [row["state"] for row in marked] else last["name"]
        self.ending: str | None = None
        self._withheld = set(self.steps)
        # After several retries, the order of the writes no longer says which reopened step the handler comes to first.
        retried = len(marked) == 1 and _was_reopened(marked[0]) and not self.interrupted
        self._reopened = {row["name"] for row in rows if _was_reopened(row)} if retried else set()
        if self.interrupted:
            self.steps = [last["name"]]
            # Steps that ended later may cancel the branch of the last one, so it gets to go first.
            self._withheld = {row["name"] for row in rows[rows.index(last) :]}
        self._unreached = {_FURTHER_WAIT.sub("", name) for name in self.steps}
        self._withheld |= self._unreached
        self._parked: dict[asyncio.Future[None], Step] = {}
        self.withholding = bool(self._unreached)
        set_by = "interruption" if self.interrupted else self.detail.get("set_by")
        self._complete = set_by is None  # no branch was on its way to a step when the mark was set
        self._beside = set() if set_by == "retry" or self.accepted or not self.steps else self._steps_beside(rows)
        self._unfinished: set[str] = set()
        if (run := self.detail.get("unfinished")) and not (self.interrupted or self.accepted) and run["code"] != code():
            self._unfinished = _last_steps(run, rows, max(map(_sequence, marked), default=0))
        self.kept: set[str] = set()
        if (retry := self.detail.get("retried")) and not self.accepted:
            self.kept.update(retry["kept"])
            if not code().startswith(self.detail.get("code", "")):
                self._unfinished.update(retry["required"])
        self.ahead = self.withholding or bool(self._unfinished)

    @classmethod
    def of(cls, rows: Iterable[StoredStep], code: Callable[[], str]) -> Mark | None:
        """None if the handler has recorded nothing."""
        own = [row for row in rows if _can_be_marked(row)]
        return cls(own, code) if own else None

    @property
    def holds(self) -> bool:
        """Whether the job would be held if the replay got no further."""
        if self.accepted or not self.ahead:
            return False
        if self._unreached:
            return True
        suspect = (self._complete or self._beside) if self.withholding else self._unfinished
        return bool(suspect) and any(step.state == "new" for step in self._waiting())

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
        if (handled := sys.exception()) is not None and step.name in self.lasting and not may_recur(handled):
            self.lasting = []  # it waited while handling an error, which its next attempt may not meet
        self._unfinished.discard(step.name)
        if step.state == "due" and step.name in self._beside:  # it has no outcome to wait for
            self.note_outcome(step)
        if self.withholding and not (self._unreached or self._beside):
            if branches.alive and self._complete and not self.accepted:
                if step.name in self._withheld:
                    self._stop_withholding_soon(LOOP_TURNS)
            else:
                self.withholding = False
        if self._resume_free():
            await asyncio.sleep(0)  # those that came earlier go first
        if self._parks(step):
            resumed = asyncio.get_running_loop().create_future()
            self._parked[resumed] = step
            await branches.park(None, resumed)

    def note_outcome(self, step: Step) -> None:
        """The handler is about to get this step's outcome."""
        if step.name in self._beside:
            self._beside.remove(step.name)
            if not (self._unreached or self._beside):
                self._stop_withholding_soon(LOOP_TURNS)

    def release(self) -> bool:
        """Every branch is quiet. Hand over what was withheld, unless the job must be held. Returns whether any was."""
        if self.accepted:
            return False
        if self._unreached:  # the rest of the mark may now lie behind one of the outcomes
            self._complete = False
            return self._resume([resumed for resumed, step in self._parked.items() if step.settled])
        if self.holds:
            return False
        self.withholding = False  # the steps that it did not come to were removed, which is harmless
        return self._resume_free()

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
        if missed := self._unreached or (self._beside if self.withholding else self._unfinished):
            return f"the handler {what} before it reaches {_listed(sorted(missed))}, where the job had got to"
        return f"the handler {what} while the job is still at {_listed(sorted(self.steps))}"

    def _steps_beside(self, rows: Sequence[StoredStep]) -> set[str]:
        """The steps of other branches that were in flight, or gave their outcomes before any marked step did."""
        after = 0 if self._complete else self.detail.get("optional_until", 0)
        if retry := self.detail.get("retried"):
            # A kept step has an earlier number than a reopened one, although it may lie behind that in the handler.
            after = max(after, retry["until"])
        begun = set() if self._complete else {row["name"] for row in rows if _began(row) and row["sequence"] > after}
        begun -= set(self.steps)
        # Only the outcomes that went to branches are numbered.
        if not (numbered := [(row["name"], wave) for row in rows if (wave := row["wave"]) is not None]):
            return begun
        first = min((wave for name, wave in numbered if name in self._withheld), default=math.inf)
        settled = {row["name"] for row in rows if row["state"] not in ("due", "waiting") and row["sequence"] > after}
        return begun | {name for name, wave in numbered if wave < first and name in settled}

    def _stop_withholding_soon(self, turns: int) -> None:
        """Give the other branches a few loop turns, in which a step that was added to one of them turns up."""
        if turns:
            asyncio.get_running_loop().call_soon(self._stop_withholding_soon, turns - 1)
        elif not self.holds:
            self.withholding = False
            self._resume_free()

    def _parks(self, step: Step) -> bool:
        if self.withholding:
            return not self.accepted and (not step.settled or step.name in self._withheld)
        return step.state == "new" and bool(self._unfinished)

    def _resume_free(self) -> bool:
        """Resume the steps that need not park any longer. Returns whether there were any."""
        if self.withholding:
            return False
        self.ahead = bool(self._unfinished)
        if not self._parked:
            return False
        return self._resume([resumed for resumed, step in self._parked.items() if not self._parks(step)])

    def _waiting(self) -> list[Step]:
        return [step for resumed, step in self._parked.items() if not resumed.done()]

    def _resume(self, futures: Iterable[asyncio.Future[None]]) -> bool:
        pending = [future for future in futures if not future.done()]
        for future in pending:
            future.set_result(None)
        return bool(pending)


def _last_steps(run: UnfinishedRun, rows: Sequence[StoredStep], mark_sequence: int) -> set[str]:
    """The last step of that run, if it came after the mark, and the steps that it ran side by side.

    The others need no watching: a step that takes the place of one of them parks, and keeps the replay from the last.
    """
    done = [row for row in rows if row["state"] == "succeeded" and run["after"] < row["sequence"] <= run["last"]]
    last = max([mark_sequence, *map(_sequence, done)])
    return {row["name"] for row in done if row["sequence"] == last or row["wave"] is not None}


def _was_cut_short(error: str | None) -> bool:
    return error is not None and from_json(error)["type"] == CUT_SHORT.type


def _can_be_marked(row: StoredStep) -> bool:
    if row["name"].startswith(UNWINDING) or row["kind"] in _NEVER_MARKED:
        return False
    return bool(row["marked"]) or row["state"] != "due" or not _was_cut_short(row["error"])


def _was_reopened(row: StoredStep) -> bool:
    return row["state"] == "due" and not row["attempts"] and row["error"] is None


def _began(row: StoredStep) -> bool:
    """Whether its only record is the one that was made before its first call."""
    return row["kind"] == "step" and row["revision"] == 1 and not row["generation"] and _was_reopened(row)


def _mark_of_version_1(rows: Sequence[StoredStep]) -> list[StoredStep]:
    """Version 1 stored no mark. Take the first step that a retry has reopened, or else the last wait."""
    if reopened := [row for row in rows if _was_reopened(row) and row["generation"]]:
        return [min(reopened, key=_sequence)]
    waits = [row for row in rows if row["kind"] in _WAITS or row["state"] in ("waiting", "due")]
    return [max(waits, key=_sequence)] if waits else []


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return f"step{'s' * (len(names) > 1)} {', '.join(map(repr, names[:MOST_NAMED]))}{more}"
