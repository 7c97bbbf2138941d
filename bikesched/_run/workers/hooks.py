"""What an application has declared to run in its worker threads and worker processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from bikesched._base.errors import UsageError

BlockingWrapper = Callable[[], AbstractContextManager[object]]
# A value, or else an exception. It is passed as a pair because futures and tasks treat some exceptions specially.
Returned = tuple[Any, BaseException | None]


@dataclass(slots=True)
class WorkerHooks:
    """The functions that `wrap_blocking` and `on_process_start` were given.

    Attributes:
        wrappers: Entered around each function, in its thread or process. The first is outermost.
        process_setup: Called in each new worker process, before it loads any other function.
    """

    wrappers: list[BlockingWrapper] = field(default_factory=list)
    process_setup: list[Callable[[], object]] = field(default_factory=list)


def call_wrapped(wrappers: Sequence[BlockingWrapper], fn: Callable[..., Any], args: tuple[Any, ...]) -> Returned:
    """A wrapper sees the function's exception, but can neither swallow nor replace it."""
    raised = None
    try:
        if not wrappers:
            return fn(*args), None
        with ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(wrapper())
            try:
                return fn(*args), None
            except BaseException as error:
                raised = error
                raise
    except BaseException as error:
        return None, error if raised is None else raised
    return None, UsageError("a wrapper of blocking functions swallowed another's error") if raised is None else raised
