"""The project's one `Bikesched`, made from the setting `BIKESCHED`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import import_string

from bikesched import Bikesched, InvalidArgument
from bikesched._app.frameworks import attach
from bikesched.contrib.django import _orm
from bikesched.contrib.django._database import DjangoDatabase
from bikesched.contrib.django._processes import SetUpDjango

# Each thread may keep an ORM connection. The tables are made by `manage.py migrate`.
DEFAULTS: dict[str, Any] = {"database": DEFAULT_DB_ALIAS, "threads": 20, "migrate": False}


def options_in(setting: object, name: str, *importable: str) -> dict[str, Any]:
    """A setting's dict, with keys in lower case. The `importable` options may be given as dotted paths."""
    if not isinstance(setting, Mapping):
        raise ImproperlyConfigured(f"{name} must be a dict, not {type(setting).__name__}")
    options = {str(key).lower(): value for key, value in setting.items()}
    for key in importable:
        if isinstance(path := options.get(key), str):
            try:
                options[key] = import_string(path)
            except ImportError as error:
                raise ImproperlyConfigured(f"{name}[{key!r}] cannot be imported: {error}") from error
    return options


def _make() -> tuple[Bikesched, DjangoDatabase]:
    options = DEFAULTS | options_in(getattr(settings, "BIKESCHED", {}), "BIKESCHED", "serializer")
    if isinstance(resources := options.get("resources"), str):  # later, since its module may import this instance
        options["resources"] = lambda: import_string(resources)()
    database = DjangoDatabase(options.pop("database"))
    try:
        made = Bikesched(**options)
    except (InvalidArgument, TypeError) as error:
        raise ImproperlyConfigured(f"BIKESCHED: {error}") from None
    attach(made, database, database.open_transaction)
    made.wrap_blocking(_orm.as_around_a_request)
    made.middleware(_orm.check_async_orm)
    made.on_process_start(SetUpDjango())
    return made, database


bikesched, database = _make()
