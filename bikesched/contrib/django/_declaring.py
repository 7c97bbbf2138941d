"""Declaring a handler for each task, with the options of its backend.

A node claims jobs by name, so a task has a name of its own only if every process is sure to find it. All other tasks
of a backend share one name, and are imported when they run.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from bikesched import InvalidArgument, Retry, TypedJob
from bikesched.contrib.django._instance import bikesched, options_in
from bikesched.contrib.django._results import UnknownTask, task_at
from bikesched.contrib.django._running import run_task
from bikesched.contrib.django._tasks_api import BaseTaskBackend, Task

ONE_ATTEMPT = Retry(attempts=1)


class TaskJob(NamedTuple):
    job: TypedJob[Any, Any]
    group: Callable[..., Any] | None  # takes the task's arguments


_declared: dict[tuple[str, str | None], TaskJob] = {}  # by backend and task. None stands for all other tasks.
_declaring = threading.Lock()


def declare_all(backend: BaseTaskBackend, found: Iterable[Task[..., Any]]) -> None:
    """Declare the tasks in `found` that belong to the backend, and the tasks that its options name."""
    # Look them up by path, as a worker does, since a module may also hold a copy that `using` has made.
    paths = [task.module_path for task in found if task.backend == backend.alias]
    try:
        tasks = [task_at(path) for path in (*paths, *_own_options(backend))]
    except UnknownTask as error:
        raise ImproperlyConfigured(f"TASKS[{backend.alias!r}]: {error}") from error
    _declare(backend, None, {})
    for task in tasks:
        if task.backend == backend.alias:
            _declare(backend, task.module_path, {"queue": task.queue_name, "priority": int(task.priority)})
        elif task.module_path in _own_options(backend):
            raise ImproperlyConfigured(f"{_setting(backend)} names {task.module_path}, a task of another backend")


def job_for(backend: BaseTaskBackend, path: str) -> TaskJob:
    return _declared.get((backend.alias, path)) or _declare(backend, None, {})


def is_task(name: str) -> bool:
    return any(declared.job.name == name for declared in _declared.copy().values())


def _declare(backend: BaseTaskBackend, path: str | None, defaults: dict[str, Any]) -> TaskJob:
    with _declaring:
        if (known := _declared.get((backend.alias, path))) is not None:
            return known
        setting = _setting(backend)
        options: dict[str, Any] = {"retry": ONE_ATTEMPT} | options_in(backend.options, setting, "group")
        options.pop("tasks", None)
        if "recurrence" in options:
            raise ImproperlyConfigured(f"{setting} would make every task recur: put recurrence under 'tasks'")
        if path in (own := _own_options(backend)):
            options |= options_in(own[path], setting := f"{setting}['tasks'][{path!r}]", "group")
        if stray := options.keys() & {"queue", "priority"}:
            raise ImproperlyConfigured(f"{setting} takes no {min(stray)}: give it to @task or to task.using()")
        if not callable(group := options.pop("group", None)) and group is not None:
            raise ImproperlyConfigured(f"{setting}['group'] must be a function, or the dotted path of one")
        try:
            declare = bikesched.handler(path or f"django.tasks.{backend.alias}", **defaults, **options)
            job = declare(partial(run_task, type(backend), options["retry"]))
        except InvalidArgument as error:
            raise ImproperlyConfigured(f"{setting}: {error}") from None
        _declared[backend.alias, path] = declared = TaskJob(job, group)
        return declared


def _own_options(backend: BaseTaskBackend) -> dict[str, Any]:
    """The options of single tasks, by their paths."""
    own = options_in(backend.options, _setting(backend)).get("tasks", {})
    if not isinstance(own, dict):
        raise ImproperlyConfigured(f"{_setting(backend)}['tasks'] must be a dict from a task's path to its options")
    return own


def _setting(backend: BaseTaskBackend) -> str:
    return f"TASKS[{backend.alias!r}]['OPTIONS']"
