"""What a retry by hand would do, and why it may be refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Self
from uuid import UUID

from bikesched._base.arguments import flag, name_of
from bikesched._base.errors import InvalidArgument
from bikesched._model.info import StepKind

Later = Literal["keep", "redo"]
RetryAction = Literal["rerun", "replace", "recheck", "retry_children", "keep"]
RetryReason = Literal[
    "ended_it", "interrupted", "undone", "from_step", "after_undone", "taken_after_undone", "done_after_undone",
    "cut_short_after_undone", "done_after_failure", "undo_unfinished",
]  # fmt: skip

_REASONS: dict[RetryReason, str] = {
    "ended_it": "it ended the job",
    "interrupted": "it had not finished",
    "undone": "it was undone",
    "from_step": "the retry starts at it or before it",
    "after_undone": "it came after a step that was undone",
    "taken_after_undone": "it came after a step that was undone",
    "done_after_undone": "it may have used the result of a step that was undone",
    "cut_short_after_undone": "it may have been cut short while it used the result of a step that was undone",
    "done_after_failure": "it came after the failure that is reopened",
    "undo_unfinished": "its compensation began and did not finish",
}

# A step that runs again for one of these reasons may have had an effect that nothing has undone.
_MAY_HAVE_WORKED = ("ended_it", "interrupted", "cut_short_after_undone", "done_after_failure", "undo_unfinished")

# The refusals that `later=` lifts.
NEED_LATER = (
    "done_after_undone", "resolved_after_undone", "cut_short_after_undone", "done_after_failure", "partly_undone",
    "undo_unfinished", "child_not_undone",
)  # fmt: skip

# By the reason that retry_plan.sql, retry.sql or resolve.sql gives. `{step}` is like "step 'ship'".
REFUSALS = {
    "live": "it has not ended",
    "succeeded": "it has succeeded, and can only be retried from a step (from_step)",
    "occurrence": "its recurrence has another occurrence that is live",
    "mailbox_read": (
        "a later job has taken messages from its mailbox, or one was redelivered. "
        "Send again those that this one did not finish"
    ),
    "mailbox_held": "another job holds its mailbox now. Cancel that one first",
    "not_undone": "it could not be undone. First retry it without from_step and new_keys, or resolve its steps",
    "no_such_step": "it has no {step}",
    "live_children": "some of its children have not ended",
    "no_return": "the retry would cross drop_compensations in {step}",
    "done_after_undone": "{step} did work that was not undone, and may have used the result of a step that was. "
    "Pass later='keep' to leave that work, or later='redo' to do it again",
    "resolved_after_undone": "the result given for {step} may depend on an earlier step that was undone, and that will "
    "run again. Pass later='keep' to use the result all the same",
    "cut_short_after_undone": "{step} may have been cut short after it used the result of a step that was undone. Pass "
    "later='keep' to run it under its old key or later='redo' under a new one, or resolve it",
    "done_after_failure": "{step} did work, or may have, after the failure that would be reopened. If that work does "
    "not matter, as with an alert, pass later='keep', or later='redo' to do it again when it is reached. If it paid or "
    "refunded, running the failed step again may be wrong: resolve that step with a result, or leave the job",
    "undo_unfinished": "the compensation of {step} began and did not finish, so it may have had its effect. If it did, "
    "resolve the step with no_effect=True. If it did not, pass later='keep'",
    "partly_undone": "{step} was undone, but one of its children left work done. Pass later='redo' to do that again",
    "child_not_undone": "a child of {step} was cancelled without being undone, and a new child would repeat its work. "
    "Retry without from_step to let it go on, or pass later='redo' to do that work again",
    "unknown_outcome": "{step} may have had its effect, which a new key would repeat. Resolve it first",
    "replaced": "its parent was retried, and has replaced it",
    "parent_undone": "its payload may hold a result that its parent has undone. Retry the parent, or pass later='keep'",
    "parent_ended": "its parent has failed or been cancelled, and would not undo it again. Retry the parent",
    "result_taken": "its parent has taken its result. Once the parent has ended, retry that from the step that started "
    "this child. Or pass later='keep' to leave the parent with the old result",
    "result_to_undo": "its parent has taken its result, and may yet undo that. Once the parent has ended, retry that "
    "from the step that started this child",
    "handled_by_parent": "its parent has handled its failure",
    "not_a_function": "{step} is a wait or starts children. Publish its event, or retry or resolve the child",
    "was_undone": "{step} was undone, and runs again on a retry",
    "has_result": "{step} has a result already",
    "handled": "the handler caught the failure of {step} and went on. To run it again, retry from that step",
    "not_unknown": "it is being undone, and the outcome of {step} is not unknown",
    "nothing_to_undo": "it is being undone, and {step} has neither an unknown outcome nor a failed compensation",
}


@dataclass(frozen=True, slots=True)
class RetryStep:
    """What a retry does with one step. Its text says so in words.

    Attributes:
        job_id: The job, or one of its descendants.
        action: `rerun`: it runs or waits again, and its unsuccessful children are retried. `replace`: it starts new
            children. `recheck`: it keeps its event unless its key is now another. `retry_children`: its child is
            retried. `keep`: it stays, since `later="keep"`.
        key: The `current_step().key` that it will run under. None if it calls no function.
        new_key: Whether that key differs from its last.
        undo_first: It is undone before it runs again.
    """

    job_id: UUID
    name: str
    kind: StepKind
    action: RetryAction
    reason: RetryReason
    key: str | None
    new_key: bool
    undo_first: bool

    def __str__(self) -> str:
        if self.action == "rerun" and self.key is not None:
            what = f"runs again, under {'a new' if self.new_key else 'the same'} key"
            if self.new_key and self.reason in _MAY_HAVE_WORKED:
                what += ", which may repeat its effect"
        elif self.action == "retry_children" or (self.action == "rerun" and self.kind in ("call", "map")):
            what = "retries its unsuccessful children, with their old payloads"
        elif self.action == "rerun":
            what = "is recorded anew" if self.kind in ("now", "emit", "send", "publish") else "waits again"
        else:
            words = {"replace": "starts new children", "recheck": "waits again if its key has changed", "keep": "stays"}
            what = words[self.action]
        return f"{'is undone, and then ' * self.undo_first}{what} ({_REASONS[self.reason]})"


@dataclass(frozen=True, slots=True)
class RetryPlan:
    """What `handle.retry()` would do now, with the same keywords.

    Attributes:
        refusal: Why it would be refused, or None.
        needs_later: It is refused only until `later=` is given.
        only_undoing: The job is `compensation_failed`, so only its undoing is tried again.
        steps: The steps that change, the job's own first. All others stay as recorded.
        children: How many of its descendants are retried with it.
    """

    job_id: UUID
    refusal: str | None
    needs_later: bool
    only_undoing: bool
    steps: tuple[RetryStep, ...]
    children: int


class RetryCount(int):
    """How many jobs `admin.retry` retried.

    Attributes:
        refused: How many more matched, but refused and were left as they were.
    """

    refused: int

    def __new__(cls, retried: int, refused: int = 0) -> Self:
        count = super().__new__(cls, retried)
        count.refused = refused
        return count


def recorded_name(value: object, argument: str) -> str:
    if (name := name_of(value, argument)).startswith("bikesched:"):
        raise InvalidArgument(f"{argument} must name one of the handler's steps, not {name!r}")
    return name


def retry_options(later: object = None, new_keys: object = False, from_step: object = None) -> dict[str, object]:
    """Check the keywords of a retry, and return those that were given."""
    if later not in (None, "keep", "redo"):
        raise InvalidArgument(f"later must be 'keep' or 'redo', not {later!r:.50}")
    step = None if from_step is None else recorded_name(from_step, "from_step")
    options = {"later": later, "new_keys": flag(new_keys, "new_keys"), "from_step": step}
    return {name: value for name, value in options.items() if value}
