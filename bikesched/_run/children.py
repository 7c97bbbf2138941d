"""Starting child jobs and collecting their results."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Generic, Literal, TypeVar
from uuid import UUID

from bikesched._base.arguments import flag
from bikesched._base.errors import BikeschedError, InvalidArgument, JobCancelled, JobFailed, UsageError
from bikesched._codec.concealing import Concealer
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepKind
from bikesched._model.new_jobs import JobBatch, many
from bikesched._model.typed import ChildOptions, TypedJob
from bikesched._run.arguments import When, checked, function
from bikesched._run.outcome import permanent
from bikesched._run.protocols import WaitContext
from bikesched._run.step import RESERVED, UNWINDING, Step
from bikesched._run.waits.record import optional_deadline, record_once, wait

R = TypeVar("R")

MAX_CHILDREN = 100_000


class Children:
    """The children of one step."""

    def __init__(self, run: WaitContext, step: str, job: object, options: dict[str, Any]) -> None:
        compensate = options.pop("compensate", None)
        self.compensate: Callable[[Any], Any] | None = (
            None if compensate is None else function(compensate, "compensate")
        )
        self._run = run
        self._step = step
        self._job = run.node.builder.resolve(job)
        self._options = options

    @property
    def codec(self) -> Codec:
        """Loads a child's result."""
        return self._run.node.builder.codecs.of(self._job.result_type if isinstance(self._job, TypedJob) else Any)

    @property
    def _compensable(self) -> bool | None:
        return None if self.compensate is None else True

    async def spawn(self, payload: object, detach: bool) -> ChildJob[Any]:
        def prepare() -> tuple[str, JobBatch]:
            # A failure handler's children are detached, or the job's failure would cancel them.
            jobs = self._new_jobs([payload], "detached" if detach or self._run.unwinding else "attached")
            return jobs.ids[0], jobs

        job_id = await record_once(self._run, self._step, "spawn", prepare, compensable=self._compensable)
        return ChildJob(UUID(job_id), self, self._step)

    async def start_and_collect(
        self,
        kind: StepKind,
        payloads: Sequence[object],
        limit: dict[str, Any],
        parallelism: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        children: dict[str, object] = {"step": self._step, "count": len(payloads), "owned": True}
        if parallelism is not None:
            children["parallelism"] = parallelism
        if return_exceptions:
            children["tolerant"] = True
        prepare = (lambda: self._new_jobs(payloads, "attached", parallelism)) if payloads else None
        step = await wait(
            self._run, self._step, kind, prepare, children=children, compensable=self._compensable, **limit
        )
        return self._results(step, return_exceptions)

    async def collect(self, name: str, limit: dict[str, Any], catch_up: bool) -> Any:
        if catch_up or self._step in self._run.journal.catching_up:
            self._run.journal.catching_up.add(name)
        step = await wait(self._run, name, "children", children={"step": self._step, "count": 1}, **limit)
        return self._results(step, False)[0]

    def _new_jobs(
        self, payloads: Sequence[object], relation: Literal["attached", "detached"], parallelism: int | None = None
    ) -> JobBatch:
        run = self._run
        inherited = {"reference": run.claim["reference"]} if self._options.get("reference") is None else {}
        with checked(self._step):
            jobs = run.node.builder.jobs(self._job, payloads, {**self._options, **inherited}, ChildOptions)
        starting = len(payloads) if parallelism is None else parallelism
        jobs.options = [
            options.as_child(run.id, self._step, n, relation if n < starting else "held")
            for n, options in enumerate(jobs.options)
        ]
        return jobs

    def _results(self, step: Step, return_exceptions: bool) -> list[Any]:
        if step.result is None:
            raise permanent(UsageError(f"step {self._step!r}: {step.error_info.message}"))
        codec, what = self.codec, f"a child's result in step {self._step!r}"
        results: list[Any] = [JobCancelled(UUID(int=0), "it was deleted")] * (step.child_count or 0)
        for outcome in json.loads(step.result):
            if len(outcome) == 2:
                results[outcome[0]] = self._run.journal.recall(codec, outcome[1], what, f"{self._step}:{outcome[0]}")
                continue
            position, job_id, state, error, reason = outcome
            results[position] = unsuccessful(self._run.node.builder.codecs.texts, UUID(job_id), state, error, reason)
            if not return_exceptions:
                raise self._to_raise(results[position])
        if not return_exceptions and (deleted := next((r for r in results if isinstance(r, JobCancelled)), None)):
            raise self._to_raise(deleted)
        return results

    def _to_raise(self, error: BikeschedError) -> BikeschedError:
        error.add_note(f"It is a child of step {self._step!r}.")
        return permanent(error)


def within_limit(payloads: object) -> list[object]:
    items = list(islice(many(payloads), MAX_CHILDREN + 1))
    if len(items) > MAX_CHILDREN:
        raise InvalidArgument(f"payloads has more than {MAX_CHILDREN:,} items, the limit of a map")
    return items


def unsuccessful(
    texts: Concealer, job_id: UUID, state: str, error: dict[str, str] | None, reason: str | None
) -> JobFailed | JobCancelled:
    """The exception that asking for the result of a failed or cancelled job raises."""
    if state == "cancelled" or error is None:
        return JobCancelled(job_id, texts.reveal_reason(reason))
    return JobFailed(job_id, texts.reveal_error(error))


class ChildJob(Generic[R]):
    """A child that `job.spawn` started.

    Attributes:
        id: The child's job id.
    """

    def __init__(self, job_id: UUID, siblings: Children, step: str) -> None:
        self.id = job_id
        self._siblings = siblings
        self._step = step
        self._waits = 0

    async def result(self, timeout: When | None = None, *, catch_up: bool = False) -> R:
        """Wait for the child, holding no slot. Raises `JobFailed`, `JobCancelled` or `WaitTimeout`.

        After a timeout the child goes on, and can be waited for again.
        """
        with checked(self._step):
            limit, catch_up = optional_deadline(timeout), flag(catch_up, "catch_up")
        self._waits += 1
        prefix = UNWINDING if self._step.startswith(UNWINDING) else RESERVED
        result: R = await self._siblings.collect(f"{prefix}result-{self._waits}:{self._step}", limit, catch_up)
        return result
