"""The Django app. It gives a project one `bikesched`, a backend for `django.tasks`, and the web UI.

Django imports this package before its settings and apps are ready, so the names below are loaded on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from bikesched._base.errors import MissingExtra

try:
    import django  # noqa: F401
except ImportError:
    raise MissingExtra("bikesched.contrib.django", "django") from None

if TYPE_CHECKING:
    from bikesched.contrib.django._admin import admin_urls
    from bikesched.contrib.django._backend import Backend
    from bikesched.contrib.django._instance import bikesched

__all__ = ["Backend", "admin_urls", "bikesched"]

_MODULES = {"Backend": "_backend", "admin_urls": "_admin", "bikesched": "_instance"}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value
