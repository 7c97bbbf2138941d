"""Refusing a handler with `process=True` that could never run: when it is declared, or else when its node starts."""

from __future__ import annotations

import os
from collections.abc import Callable

from bikesched._base.errors import InvalidArgument, SerializationError, WrongType
from bikesched._run.execution import handler_mode
from bikesched._run.node_context import NodeContext
from bikesched._run.workers.crossing import ADVICE, SCRIPT, cannot_cross, dump
from bikesched._run.workers.processes import NEEDS_POSIX


def check_process_handler(fn: Callable[..., object], name: str) -> None:
    """Called by the decorator. The function is not yet bound to its name, so it is too early to pickle it."""
    if os.name != "posix":
        raise InvalidArgument(NEEDS_POSIX)
    if handler_mode(fn) == "loop":
        raise WrongType(
            f"the handler of {name!r} must be a plain `def` to have process=True. "
            "In an async handler, pass process=True to job.step"
        )
    if "<" in (qualified := getattr(fn, "__qualname__", "")):
        raise SerializationError(f"the handler of {name!r}, {qualified}, cannot cross between processes. {ADVICE}")


async def check_process_handlers(node: NodeContext) -> None:
    """The node has imported its modules, so a worker will too. Only importing its script takes a process to try."""
    processes = node.executor.processes
    for name, handler in list(node.handlers.items()):
        if handler.mode != "process":
            continue
        types = [kind for kind in (handler.payload_type, handler.result_type) if isinstance(kind, type)]
        modules: set[str] = set()
        for what, value in (
            (f"the handler of {name!r}", handler.fn),
            (f"the payload or the result of {name!r}", types),
            ("a function of wrap_blocking or on_process_start", processes.hooks),
        ):
            try:
                dump(value, modules)
            except Exception as error:
                raise cannot_cross(what, error) from error
        if modules & {"__main__", SCRIPT}:
            await processes.check(handler.fn)
