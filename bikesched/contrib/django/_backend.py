"""The backend for `django.tasks`."""

from __future__ import annotations

from typing import Any
from uuid import UUID

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from bikesched._app.frameworks import read_job
from bikesched.contrib.django._declaring import is_task, job_for
from bikesched.contrib.django._instance import bikesched, database
from bikesched.contrib.django._results import payload_of, result_of
from bikesched.contrib.django._tasks_api import (
    BaseTaskBackend,
    Task,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
    signals,
)


class Backend(BaseTaskBackend):
    """Runs each task as a job. It writes and reads on the ORM's connection, and so within `atomic()`."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if apps.apps_ready and not apps.is_installed(__package__):
            raise ImproperlyConfigured(f"TASKS[{alias!r}] needs {__package__!r} in INSTALLED_APPS")

    def enqueue(self, task: Task[..., Any], args: Any, kwargs: Any) -> TaskResult[Any]:
        """Store the task as a job. `@task` or `using` has already validated it."""
        if task.backend != self.alias:
            task = task.using(backend=self.alias)
        payload, (job, group) = payload_of(task, args, kwargs), job_for(self, task.module_path)
        run_after = task.run_after
        if run_after is not None and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        handle = bikesched.sync.schedule(
            job,
            payload,
            queue=task.queue_name,
            priority=int(task.priority),
            at=run_after,
            group=group and group(*payload["args"], **payload["kwargs"]),
            reference=None if job.name == task.module_path else task.module_path,
            connection=database.for_writing(),
        )
        result: TaskResult[Any] = TaskResult(
            task=task,
            id=str(handle.id),
            status=TaskResultStatus.READY,
            enqueued_at=timezone.now(),
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=payload["args"],
            kwargs=payload["kwargs"],
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[Any]:
        try:
            job_id = UUID(str(result_id))
        except ValueError:
            raise TaskResultDoesNotExist(result_id) from None
        job = read_job(bikesched, job_id, database.for_reading())
        if job is None or not is_task(job.info.name):
            raise TaskResultDoesNotExist(result_id)
        return result_of(job)
