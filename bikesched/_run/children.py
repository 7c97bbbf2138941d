"""Starting child jobs and collecting their results."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar
from uuid import UUID

from bikesched._base.errors import BikeschedError, ErrorInfo, InvalidArgument, JobCancelled, JobFailed, UsageError
from bikesched._model.info import StepKind
from bikesched._model.new_jobs import JobBatch, many
from bikesched._model.typed import ChildOptions, TypedJob
from bikesched._run.arguments import When, checked
from bikesched._run.journal import RESERVED, UNWINDING, Step
from bikesched._run.outcome import permanent
from bikesched._run.waits import mark, optional_deadline, wait

if TYPE_CHECKING:
    from bikesched._run.run import Run

R = TypeVar("R")

MAX_CHILDREN = 100_000


class Brood:
    """The children of one step."""

    def __init__(self, run: Run, step: str, job: object, options: Mapping[str, Any]) -> None:
        self._run = run
        self._step = step
        self._job = run.node.builder.resolve(job)
        self._options = options

    async def spawn(self, payload: object, detach: bool) -> ChildJob[Any]:
        def prepare() -> tuple[str, JobBatch]:
            # A failure handler's children outlast the failure that cancels the others.
            jobs = self._draft([payload], "detached" if detach or self._run.unwinding else "attached")
            return jobs.ids[0], jobs

        return ChildJob(UUID(await mark(self._run, self._step, "spawn", prepare)), self, self._step)

    async def start_and_collect(
        self,
        kind: StepKind,
        payloads: Sequence[object],
        limit: dict[str, Any],
        parallelism: int | None = None,
        tolerant: bool = False,
    ) -> list[Any]:
        children: dict[str, object] = {"step": self._step, "count": len(payloads), "owned": True}
        if parallelism is not None:
            children["parallelism"] = parallelism
        if tolerant:
            children["tolerant"] = True
        prepare = (lambda: self._draft(payloads, "attached", parallelism)) if payloads else None
        return self._results(await wait(self._run, self._step, kind, prepare, children=children, **limit), tolerant)

    async def collect(self, name: str, limit: dict[str, Any]) -> Any:
        step = await wait(self._run, name, "children", children={"step": self._step, "count": 1}, **limit)
        return self._results(step, False)[0]

    def _draft(
        self, payloads: Sequence[object], tie: Literal["attached", "detached"], parallelism: int | None = None
    ) -> JobBatch:
        run = self._run
        inherited = {"reference": run.claim["reference"]} if self._options.get("reference") is None else {}
        with checked(self._step):
            jobs = run.node.builder.jobs(self._job, payloads, {**self._options, **inherited}, ChildOptions)
        starting = len(payloads) if parallelism is None else parallelism
        jobs.options = [
            options.as_child(run.id, self._step, n, tie if n < starting else "held")
            for n, options in enumerate(jobs.options)
        ]
        return jobs

    def _results(self, step: Step, tolerant: bool) -> list[Any]:
        if step.result is None:
            raise permanent(UsageError(f"step {self._step!r}: {step.error_info.message}"))
        result_type = self._job.result_type if isinstance(self._job, TypedJob) else Any
        codec, what = self._run.node.builder.codecs.of(result_type), f"a child's result in step {self._step!r}"
        results: list[Any] = [JobCancelled(UUID(int=0), "it was deleted")] * (step.child_count or 0)
        for outcome in json.loads(step.result):
            if len(outcome) == 2:
                results[outcome[0]] = self._run.journal.recall(codec, outcome[1], what)
                continue
            position, job_id, state, error, reason = outcome
            results[position] = unsuccessful(UUID(job_id), state, error, reason)
            if not tolerant:
                raise self._to_raise(results[position])
        if not tolerant and (deleted := next((r for r in results if isinstance(r, JobCancelled)), None)):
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
    job_id: UUID, state: str, error: dict[str, str] | None, reason: str | None
) -> JobFailed | JobCancelled:
    """What those who ask for the result of such a job get."""
    if state == "cancelled" or error is None:
        return JobCancelled(job_id, reason)
    return JobFailed(job_id, ErrorInfo(**error))


class ChildJob(Generic[R]):
    """A child that `job.spawn` started.

    Attributes:
        id: The child's job id.
    """

    def __init__(self, job_id: UUID, brood: Brood, step: str) -> None:
        self.id = job_id
        self._brood = brood
        self._step = step
        self._waits = 0

    async def result(self, timeout: When | None = None) -> R:
        """Wait for the child, holding no slot. Raises `JobFailed`, `JobCancelled` or `WaitTimeout`.

        After a timeout the child goes on, and can be waited for again.
        """
        with checked(self._step):
            limit = optional_deadline(timeout)
        self._waits += 1
        prefix = UNWINDING if self._step.startswith(UNWINDING) else RESERVED
        result: R = await self._brood.collect(f"{prefix}result-{self._waits}:{self._step}", limit)
        return result
