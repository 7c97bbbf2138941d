"""Where the end of a run leaves its job's mark."""

from __future__ import annotations

from typing import Protocol

from bikesched._base.errors import BikeschedError
from bikesched._run.mark import Mark
from bikesched._run.mark_detail import MarkDetail, UnfinishedRun, unfinished_run
from bikesched._run.outcome import Outcome
from bikesched._run.renames import Renames
from bikesched._run.step import Step


class Progress(Protocol):
    """How far a run has come. `Journal` documents the members."""

    steps: dict[str, Step]
    reached: set[str]
    handling: dict[str, bool]
    mark: Mark | None
    renames: Renames | None
    divergence: str | None
    went_on: bool

    def fingerprint(self) -> str: ...
    def may_be_undone(self) -> bool: ...


def next_mark(run: Progress, outcome: Outcome, sequence: int, complete: bool) -> dict[str, object]:
    """The fields that `bikesched_finish` reads. `complete` says that no task is left on its way to a step."""
    mark = run.mark
    if outcome.kind == "succeeded":
        return {"mark": [], "mark_sequence": sequence}
    detail: MarkDetail = {} if mark is None else mark.detail.copy()
    if outcome.kind == "released":
        left = _interrupted(run, bool(_in_flight(run)))
        if "optional_until" in detail:
            _drop_reached_from_optional(detail, run)
            left["mark_detail"] = detail
        return left
    if outcome.kind == "held" and (mark is None or not mark.ahead):  # by `Renames`, which leaves the mark as it was
        return {"in_past": True, "divergence": run.divergence}
    if mark is not None and (mark.accepted or mark.interrupted):
        detail.pop("unfinished", None)
    if mark is not None and mark.accepted:
        detail.pop("retried", None)
    fields: dict[str, object] = {"mark_sequence": sequence, "mark_detail": detail}
    if mark is not None and mark.ahead and not (mark.accepted and outcome.kind == "suspended"):
        if mark.interrupted:
            detail["set_by"] = "interruption"
        return fields | {"mark": mark.steps, "in_past": True, "divergence": run.divergence}
    if outcome.kind == "suspended":
        detail.pop("unfinished", None)
        detail.pop("set_by", None)
        if "retried" not in detail or set(outcome.awaiting or ()).isdisjoint(detail["retried"]["reopened"]):
            detail.pop("retried", None)
            detail.pop("code", None)
        _note_code_for_a_cancel(detail, run)
        _drop_reached_from_optional(detail, run)
        if not complete:
            detail["set_by"] = "interruption"
        return fields | {"mark": outcome.awaiting or [], "interrupted": False}
    if outcome.kind in ("failed", "cancelled"):
        detail["code"] = run.fingerprint()
    else:
        _note_code_for_a_cancel(detail, run)
    lasting = [] if mark is None else [name for name in mark.lasting if name in run.reached]
    earlier, latest = detail.get("unfinished"), _unfinished(run, outcome, lasting)
    if latest is not None and (earlier is None or latest["last"] >= earlier["last"]):
        detail["unfinished"] = latest
    if any(map(_may_be_beside, run.steps.values())):
        detail["optional_until"] = sequence
    unrecorded = bool(_in_flight(run)) or any(step.state == "new" for step in run.steps.values())
    return fields | {"mark": lasting} | _interrupted(run, unrecorded)


def next_risks(run: Progress, outcome: Outcome, handler: object) -> dict[str, object]:
    """The steps whose renaming the mark would not notice. A suspension moves the mark past them all."""
    if outcome.kind == "suspended" and (run.mark is None or not run.mark.ahead):
        return {} if run.renames is None else {"at_risk": {}}
    interrupted = _in_flight(run)
    incidental = [name for name in _incidental(run, outcome) if run.steps[name].state != "new"]
    if outcome.kind in ("failed", "cancelled") and run.may_be_undone():
        # A retry by hand moves the mark back to an undone step, and so before those that only raised.
        incidental += [step.name for step in run.steps.values() if (step.kind, step.state) == ("step", "failed")]
    if not (interrupted or incidental):
        return {}
    renames = run.renames or Renames(handler, None, ())
    return {"at_risk": renames.with_risks(run.steps.values(), interrupted, incidental)}


def _note_code_for_a_cancel(detail: MarkDetail, run: Progress) -> None:
    """A job can be cancelled and undone while no node runs it. A retry by hand then needs to know its code."""
    if "retried" not in detail and run.may_be_undone():
        detail["code"] = run.fingerprint()


def _in_flight(run: Progress) -> list[str]:
    """The steps whose call has begun, and has no outcome on record."""
    return [
        step.name for step in run.steps.values() if step.attempts and step.state in ("new", "due") and not step.error
    ]


def _may_be_beside(step: Step) -> bool:
    """Whether a replay after an interruption has to reach this step, although it is not the last."""
    return step.order is not None or step.state == "due"


def _interrupted(run: Progress, left_unrecorded: bool) -> dict[str, object]:
    """A run that did nothing new leaves the column as it is, since an earlier run's step is still to come."""
    return {"interrupted": left_unrecorded} if left_unrecorded or run.went_on else {}


def _drop_reached_from_optional(detail: MarkDetail, run: Progress) -> None:
    """The steps that this run has come to are on the job's way again."""
    if until := detail.pop("optional_until", 0):
        missed = (step.sequence for step in run.steps.values() if _may_be_beside(step) and step.name not in run.reached)
        if until := min(until, max(missed, default=0)):
            detail["optional_until"] = until


def _unfinished(run: Progress, outcome: Outcome, marked: list[str]) -> UnfinishedRun | None:
    return unfinished_run(run.steps.values(), run.reached, _incidental(run, outcome), set(marked), run.fingerprint())


def _incidental(run: Progress, outcome: Outcome) -> set[str]:
    """The steps that the run reached because of an error which the next run may not meet."""
    # A recorded failure that the handler caught comes again on every replay. One that ended the job is reopened by a
    # retry, and any other error may be gone by the next attempt.
    ended_by_step = issubclass(type(outcome.exception), BikeschedError | BaseExceptionGroup)
    return {name for name, recorded in run.handling.items() if ended_by_step or not recorded}
