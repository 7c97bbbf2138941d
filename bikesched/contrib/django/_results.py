"""A task's call as a job's payload, and a job as a `TaskResult`."""

from __future__ import annotations

import builtins
import json
import re
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any

from django.conf import settings
from django.utils import timezone
from django.utils.module_loading import import_string

from bikesched import ErrorInfo, JobCancelled, JobFailed, JobState, PermanentError
from bikesched._app.frameworks import LoadedJob
from bikesched.contrib.django._tasks_api import Task, TaskError, TaskResult, TaskResultStatus, normalize_json

UNKNOWN_WORKER = "bikesched"  # a job keeps the name of its node only while it runs

_STATUSES = {
    JobState.SCHEDULED: TaskResultStatus.READY,
    JobState.WAITING: TaskResultStatus.READY,
    JobState.RUNNING: TaskResultStatus.RUNNING,
    JobState.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
}


def as_json(value: object) -> Any:
    """What Django promises of arguments and return values: they arrive as after a round trip through JSON."""
    return value if value is None else json.loads(json.dumps(normalize_json(value)))


def payload_of(task: Task[..., Any], args: object, kwargs: object) -> dict[str, Any]:
    args, kwargs = as_json([args, kwargs])
    payload = {"task": task.module_path, "args": args, "kwargs": kwargs}
    declared = task_at(task.module_path)
    if task is not declared:
        run_after = task.run_after and task.run_after.isoformat()
        payload["using"] = [task.backend, task.queue_name, int(task.priority), run_after]
    return payload


def task_in(name: str, payload: dict[str, Any]) -> Task[..., Any]:
    """The task as it was enqueued. A job that was scheduled by the task's name needs no payload."""
    task = task_at(payload.get("task", name))
    if "using" not in payload:
        return task
    backend, queue_name, priority, run_after = payload["using"]
    run_after = run_after and datetime.fromisoformat(run_after)
    return replace(task, backend=backend, queue_name=queue_name, priority=priority, run_after=run_after)


@cache
def task_at(path: str) -> Task[..., Any]:
    try:
        task = import_string(path)
    except ImportError as error:
        raise UnknownTask(f"the task {path} cannot be imported: {error}") from error
    if not isinstance(task, Task):
        raise UnknownTask(f"{path} must be the task itself, as @task returns it, and not {type(task).__name__}")
    return task


class UnknownTask(PermanentError):
    """A path leads to no task."""


def result_of(job: LoadedJob) -> TaskResult[Any]:
    info, payload = job.info, job.payload or {}
    task, status = task_in(info.name, payload), _STATUSES.get(info.state, TaskResultStatus.FAILED)
    errors = [] if info.error is None else [_task_error(info.error)]
    if info.state is JobState.CANCELLED:
        errors.append(task_error(JobCancelled(info.id, info.cancel_reason)))
    # A job that waits for its next attempt has that one's number.
    started = info.started_at is not None and status != TaskResultStatus.READY
    attempts = info.attempt if started else info.attempt - 1
    result: TaskResult[Any] = TaskResult(
        task=task,
        id=str(info.id),
        status=status,
        enqueued_at=local(info.created_at),
        started_at=info.started_at and local(info.started_at),
        last_attempted_at=info.started_at and local(info.started_at),
        finished_at=info.ended_at and local(info.ended_at),
        args=payload.get("args", []),
        kwargs=payload.get("kwargs", {}),
        backend=task.backend,
        errors=errors,
        worker_ids=worker_ids(attempts, job.node),
    )
    object.__setattr__(result, "_return_value", job.result)
    return result


def worker_ids(attempts: int, latest: str | None) -> list[str]:
    """One for each attempt, since Django counts the attempts by them."""
    return [UNKNOWN_WORKER] * (attempts - 1) + [latest or UNKNOWN_WORKER] if attempts else []


def local(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def task_error(error: BaseException) -> TaskError:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    return TaskError(exception_class_path=path, traceback=ErrorInfo.of(error).traceback)


def _task_error(error: ErrorInfo) -> TaskError:
    """Finds the error's module in its traceback. An error with no class, such as a crash, counts as `JobFailed`."""
    paths = re.findall(rf"^(?:[\w<>]+\.)+{re.escape(error.type)}(?=:|$)", error.traceback, re.MULTILINE)
    plain = f"builtins.{error.type}" if hasattr(builtins, error.type) else f"bikesched.{JobFailed.__name__}"
    return TaskError(exception_class_path=paths[-1] if paths else plain, traceback=error.traceback or str(error))
