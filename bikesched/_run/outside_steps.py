"""Finding a handler's tasks that await something outside any step, such as I/O.

Such a task may yet call `job.*`, so its run is not quiet. It may not have called before, and Python 3.11 does not tell
which tasks a task has started. So they are found by following what the handler's task awaits, and its variables.

Neither asyncio nor anyio has a public way to ask what a task awaits, or which tasks a group has. So this file reads
`_fut_waiter`, `_callbacks`, `_children` and `_tasks`, and tests/steps/test_unchanged_handlers.py fails if one changes.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Container, Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from anyio.abc import TaskGroup

from bikesched._base.errors import UsageError
from bikesched._base.frames import awaiting_frames

logger = logging.getLogger("bikesched")

Task = asyncio.Task[Any]

JOINED_TIMEOUT = 30.0  # seconds for a task that the handler awaits, after which the job fails
BACKGROUND_TIMEOUT = 1.0  # seconds for any other, which may be a heartbeat that never ends
QUIET_TURNS = 3  # a task that has ended wakes its waiter through callbacks, during which neither looks busy

_TASK_GROUPS = (asyncio.TaskGroup, TaskGroup)
_JOINS = ("TaskGroup.__aexit__", "_wait", "wait_for")  # functions of asyncio and anyio that await other tasks
_LOCKS_AND_QUEUES = ("asyncio.locks", "asyncio.queues")
_LIBRARIES = ("asyncio.", "anyio.", "bikesched.")


class Await(NamedTuple):
    """Where a task is waiting, and whether the handler in turn waits for that task."""

    line: str
    joined: bool


class OutsideSteps:
    """Times for how long one run has had nothing to do but wait for such tasks.

    Attributes:
        stragglers: When last asked, some task awaited something other than a step or a task, if only a lock.
    """

    __slots__ = ("_progress", "_since", "stragglers")

    def __init__(self) -> None:
        self.stragglers = False
        self._progress = -1
        self._since = 0.0

    def quiet_for(self, progress: int) -> float:
        """The seconds since `progress`, the number of steps reached, was first seen to have this value."""
        if progress != self._progress:
            self._progress, self._since = progress, time.monotonic()
        return time.monotonic() - self._since

    def keep_awake(self, handler: Task, parked: Container[Task], progress: int) -> bool:
        """Whether the run should wait on. Raises `UsageError` if it has waited too long for a task that it needs."""
        found, self.stragglers = _find(handler, parked)
        if found is None:
            return False
        if self.quiet_for(progress) < (JOINED_TIMEOUT if found.joined else BACKGROUND_TIMEOUT):
            return True
        if found.joined:
            raise UsageError(
                f"{found.line} has awaited something outside a step for {JOINED_TIMEOUT:g} s, while another branch "
                "waits and the job could be released. Put I/O in job.step, and use job.sleep for a pause"
            )
        _warn_once(found.line)
        return False


async def until_quiet(handler: Task, timeout: float) -> bool:
    """Wait until each task that the handler waits for is in a `job.*` call, or waits for another. False on timeout."""
    deadline, quiet_turns = time.monotonic() + timeout, 0
    while quiet_turns < QUIET_TURNS:
        if time.monotonic() > deadline:
            return False
        found, _ = _find(handler, _InJobCalls())
        quiet_turns = 0 if found is not None and found.joined else quiet_turns + 1
        await asyncio.sleep(0 if quiet_turns else 0.001)
    return True


class _InJobCalls:
    def __contains__(self, task: Any) -> bool:
        modules = (frame.f_globals.get("__name__", "") for frame in awaiting_frames(task))
        return any(module.startswith("bikesched._run.job.") for module in modules)


@cache
def _warn_once(line: str) -> None:
    logger.warning("%s awaits something outside a step, and is cancelled or left behind when its job waits", line)


def _find(handler: Task, parked: Container[Task]) -> tuple[Await | None, bool]:
    """One such task, preferably one that the handler waits for, and whether there are stragglers."""
    found, stragglers, seen, todo = None, False, set(), [(handler, True)]
    while todo:
        task, joined = entry = todo.pop()
        if entry in seen or task.done():
            continue
        seen.add(entry)
        frames = list(awaiting_frames(task))
        own = [frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_LIBRARIES)]
        todo += [(other, False) for frame in own for other in _tasks_in(frame.f_locals.values())]
        if task in parked or not frames:
            continue
        future = getattr(task, "_fut_waiter", None)
        awaited = list(_tasks_in([future, *_shielded_by(future)]))
        for frame in frames[-2:]:
            if frame not in own and frame.f_code.co_qualname in _JOINS:
                awaited += _tasks_in(frame.f_locals.values())
        if awaited := [other for other in awaited if other is not task]:
            todo += [(other, joined) for other in awaited]
            continue
        stragglers = True
        todo += [(other, joined) for other in _feeders(frames, own)]
        if not _awaits_sibling(frames, own, future):
            found = Await(_line(own or frames), joined)
            if joined:
                break
    return found, stragglers


def _shielded_by(future: object) -> list[object]:
    """The future of `asyncio.shield` refers to its task only through a callback."""
    callbacks = [callback for callback, _ in getattr(future, "_callbacks", None) or ()]
    of_shield = [callback for callback in callbacks if getattr(callback, "__qualname__", "").startswith("shield.")]
    return [value for callback in of_shield for value in inspect.getclosurevars(callback).nonlocals.values()]


def _feeders(frames: list[FrameType], own: list[FrameType]) -> Iterator[Task]:
    """A method that reads an anyio memory stream waits for its object's tasks, as in a run of pydantic-ai."""
    if own and any(frame.f_globals.get("__name__") == "anyio.streams.memory" for frame in frames):
        yield from _tasks_in(getattr(own[-1].f_locals.get("self"), "__dict__", {}).values())


def _awaits_sibling(frames: list[FrameType], own: list[FrameType], future: object) -> bool:
    """A task at a lock, a queue or a future of the handler's own making is taken to wait for another branch."""
    if isinstance(future, asyncio.Future) and future.done():  # it goes on at the next turn
        return False
    innermost = frames[-1]
    if innermost.f_globals.get("__name__") in _LOCKS_AND_QUEUES:
        return True
    has_other_source = len(getattr(future, "_callbacks", None) or ()) > 1  # such as a thread
    in_own_file = bool(own) and innermost.f_code.co_filename == own[0].f_code.co_filename
    return in_own_file and not has_other_source and any(value is future for value in innermost.f_locals.values())


def _line(frames: list[FrameType]) -> str:
    """The innermost line in the outermost frame's file. Deeper frames are those of the library that does the I/O."""
    file = frames[0].f_code.co_filename
    return f"{file}:{[frame.f_lineno for frame in frames if frame.f_code.co_filename == file][-1]}"


def _tasks_in(values: Iterable[object]) -> Iterator[Task]:
    # By type, since isinstance() asks an object for its __class__, and that runs the code of a lazy proxy.
    for value in list(values):
        kind: type[Any] = type(value)
        holder: Any = value
        if issubclass(kind, asyncio.Task):
            yield holder
        elif issubclass(kind, asyncio.Future):  # the future of gather() has children
            yield from _tasks_in(getattr(holder, "_children", ()))
        elif issubclass(kind, _TASK_GROUPS):
            yield from holder._tasks
        elif kind in (list, set, tuple) and issubclass(type(next(iter(holder), None)), asyncio.Future):
            yield from _tasks_in(holder)
