"""The Tasks framework: Django's own from 6.0 on, or its backport before that and in projects that install it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import django
from django.conf import settings

from bikesched import MissingExtra

if TYPE_CHECKING or django.VERSION < (6, 0) or "django_tasks" in settings.INSTALLED_APPS:
    try:
        from django_tasks import signals, task_backends
        from django_tasks.backends.base import BaseTaskBackend
        from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
        from django_tasks.exceptions import TaskResultDoesNotExist
        from django_tasks.utils import normalize_json
    except ImportError:
        raise MissingExtra("On this version of Django, the backend for tasks", "django") from None
else:
    from django.tasks import signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import TaskResultDoesNotExist
    from django.utils.json import normalize_json

__all__ = [
    "BaseTaskBackend",
    "Task",
    "TaskContext",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "normalize_json",
    "signals",
    "task_backends",
]
