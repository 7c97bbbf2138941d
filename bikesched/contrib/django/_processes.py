"""Setting up Django in a worker process."""

from __future__ import annotations

from functools import partial
from typing import Any

import django
from django.conf import settings


class SetUpDjango:
    """When it crosses to a process, it takes along the names of the node's databases.

    Under Django's test runner these are not the ones in the settings, and the process must not use the real ones.
    """

    def __call__(self) -> None:
        django.setup()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_set_up, {alias: database.get("NAME") for alias, database in settings.DATABASES.items()})


def _set_up(names: dict[str, Any]) -> None:
    for alias in names.keys() & settings.DATABASES.keys():
        settings.DATABASES[alias]["NAME"] = names[alias]
    django.setup()
