"""Keeps a step from leaving context variables behind. A replay skips the step, so its handler would not see them."""

from __future__ import annotations

from contextlib import suppress
from contextvars import Context, copy_context

_UNSET = object()


def restore(before: Context) -> None:
    """Give each variable the value that it had, or else its default. Python cannot unset one that has neither."""
    for variable, value in copy_context().items():
        if (earlier := before.get(variable, _UNSET)) is value:
            continue
        if earlier is _UNSET:
            with suppress(LookupError):
                variable.set(Context().run(variable.get))
        else:
            variable.set(earlier)
