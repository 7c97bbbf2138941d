"""The method of `Job` that emits to a stream."""

from __future__ import annotations

from typing import TypeVar

from bikesched._model.streams import Stream, stream_of
from bikesched._run.arguments import checked
from bikesched._run.job.basics import JobBasics
from bikesched._run.output import Output, item_text
from bikesched._run.waits.record import record_once
from bikesched._store.steps import Effect

T = TypeVar("T")


class JobStreams(JobBasics):
    __slots__ = ()

    async def emit(self, name: str, stream: Stream[T], value: T, *, catch_up: bool = False) -> None:
        """Add an item to a stream once, however often the handler replays. In a step, use `current_step().emit`."""
        run = self._run
        with checked(name):
            stream = stream_of(stream)
            stored_name = self._name(name, catch_up, stream=stream.name, value=value)

        def prepare() -> tuple[str, Effect]:
            with checked(name):
                return "null", Output.of(run).single(stored_name, stream, item_text(run.node, stream, value))

        await record_once(run, stored_name, "emit", prepare)
