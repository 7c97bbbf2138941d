"""What a function sees of its step and its job in a worker process.

Both forward their calls to the node, which makes them in a thread. So whatever a function can do with them in a thread,
it can do in a process, with no further code here.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from bikesched._base.errors import UsageError
from bikesched._run.blocking_job import BlockingJob, attribute_of
from bikesched._run.context import CurrentStep, RunSummary, current_step, remote_run, running, stepping
from bikesched._run.job_calls import async_job, call_job
from bikesched._run.outcome import permanent
from bikesched._run.workers.hooks import BlockingWrapper, call_wrapped
from bikesched._run.workers.serving import NodeChannel

OnNode = Callable[..., Any]


def process_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
    """On the node: a function for a worker process, which calls `fn(*args)` as the present step."""
    run, step = running.get(), current_step()
    assert run is not None
    wrappers = run.node.executor.processes.hooks.wrappers
    summary = RunSummary.of(run)._replace(job=None)
    return partial(_call, fn, args, wrappers, summary, (step.name, step.attempt, step.key))


def call_handler(fn: Callable[[BlockingJob[Any]], object], payload: object) -> object:
    """In the worker process."""
    run = remote_run.get()
    assert run is not None and isinstance(run.job, _RemoteJob)
    run.job._known["payload"] = payload
    return fn(run.job)


def _call(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    wrappers: Sequence[BlockingWrapper],
    run: RunSummary,
    step: tuple[str, int, str],
) -> Any:
    channel = NodeChannel.current
    on_node = partial(channel.on_node, channel.call)
    remote_run.set(run._replace(job=_RemoteJob(on_node, {"id": run.id, "name": run.name, "attempt": run.attempt})))
    stepping.set(cast(CurrentStep, _RemoteStep(on_node, *step)))
    value, error = call_wrapped(wrappers, _to_completion, (fn, args))
    if error is not None:
        raise error
    return value


def _to_completion(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return asyncio.run(value) if inspect.iscoroutine(value := fn(*args)) else value


class _RemoteStep:
    def __init__(self, on_node: OnNode, name: str, attempt: int, key: str) -> None:
        self.name, self.attempt, self.key = name, attempt, key
        self._on_node = on_node
        self._run = None  # `current_step` sets it

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not callable(getattr(CurrentStep, method, None)):
            raise AttributeError(f"the step has no attribute {method!r}")
        return lambda *args, **options: self._on_node(_call_step, method, args, options)


class _RemoteJob(BlockingJob[Any, Any]):
    def __init__(self, on_node: OnNode, known: dict[str, Any]) -> None:
        self._on_node = on_node
        self._known = known

    def _attribute(self, name: str) -> Any:
        if name == "resources":
            raise permanent(UsageError("job.resources stays in the node. A worker process must open its own"))
        if name not in self._known:
            self._known[name] = self._on_node(_read_job, name)
        return self._known[name]

    def _call(self, method: str, *args: object, **options: object) -> None:
        self._on_node(_call_job, method, args, options)


def _call_step(method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(current_step(), method)(*args, **options)


def _read_job(name: str) -> Any:
    return attribute_of(async_job(running.get()), name)


def _call_job(method: str, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    call_job(running.get(), method, *args, **options)
