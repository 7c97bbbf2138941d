"""Finding a project's handlers and tasks."""

from __future__ import annotations

from importlib import import_module

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from bikesched.contrib.django._backend import Backend
from bikesched.contrib.django._declaring import declare_all
from bikesched.contrib.django._tasks_api import Task, task_backends

MODULES = ("tasks", "jobs")


def discover() -> None:
    """Import each installed app's `tasks` and `jobs`. Every process does, so all agree on the names of tasks."""
    modules = [
        import_module(f"{app.name}.{name}")
        for app in apps.get_app_configs()
        for name in MODULES
        if module_has_submodule(app.module, name)
    ]
    # Not isinstance, which would evaluate Django's lazy objects.
    found = [value for module in modules for value in vars(module).values() if issubclass(type(value), Task)]
    for backend in task_backends.all():
        if isinstance(backend, Backend):
            declare_all(backend, found)
