"""Django's Tasks framework, or its backport."""

import django

if django.VERSION >= (6, 0):
    from django.tasks import TaskResultStatus, default_task_backend, exceptions, signals, task
else:
    from django_tasks import TaskResultStatus, default_task_backend, exceptions, signals, task

__all__ = ["TaskResultStatus", "default_task_backend", "exceptions", "signals", "task"]
