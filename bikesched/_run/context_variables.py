"""Keeps a step from leaving context variables behind. A replay skips the step, so its handler would not see them."""

from __future__ import annotations

from contextlib import suppress
from contextvars import Context, copy_context


def restore(before: Context) -> None:
    """Give each variable the value that it had, or else its default. Python cannot unset one that has neither."""
    for variable, value in copy_context().items():
        if variable not in before:
            with suppress(LookupError):
                variable.set(Context().run(variable.get))
        elif before[variable] is not value:
            variable.set(before[variable])
