"""What one run emits to streams: a buffer that any thread may add to, and that is stored as fast as it can be."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol
from uuid import UUID

from bikesched._base.errors import SerializationError, StreamFull, UsageError
from bikesched._base.tasks import running_loop
from bikesched._model.observations import ItemsEmitted
from bikesched._model.streams import Stream
from bikesched._run.branches import Branches
from bikesched._run.handler import Handler
from bikesched._run.node_context import NodeContext
from bikesched._run.outcome import permanent
from bikesched._run.step import RESERVED
from bikesched._store.streams import Chunk, Emitted, Fate, SingleItem, Verdict, packed

HANDLER_STEP = RESERVED + "handler"  # `current_step().name` in a handler; functions/streams.sql spells it too

MAX_BUFFER = 32 * 2**20  # the weight that may wait to be stored
MAX_ITEMS = 1_000_000  # that one attempt adds to a stream without `keep`
MAX_CHARACTERS = 2**30  # likewise
ITEM_WEIGHT = 60  # what an item weighs besides its characters
CHUNK_WEIGHT = 64 * 2**10
WRITE_WEIGHT = 2 * 2**20
ROOM_TIMEOUT = 2.0  # seconds that a thread waits for room in the buffer

_creating = threading.Lock()


class Emitter(Protocol):
    """One attempt of a step: what `Output` needs of `CurrentStep`."""

    name: str
    _ended: bool


class OutputOwner(Protocol):
    """What `Output` needs of its run. `Run` documents the members."""

    id: UUID
    number: int
    handler: Handler
    node: NodeContext
    reported: bool  # the run is over
    output: Output | None

    @property
    def branches(self) -> Branches: ...
    @property
    def writes(self) -> bool: ...
    def hand_back(self) -> None: ...


@dataclass(slots=True)
class _Share:
    """What one attempt has added to one stream."""

    stream: Stream[Any]
    step: str
    attempt: int
    items: int = 0
    characters: int = 0


@dataclass(slots=True)
class _Buffered:
    share: _Share
    serial: int
    texts: list[str] = field(default_factory=list)
    weight: int = 0


def item_text(node: NodeContext, stream: Stream[Any], value: object) -> str:
    try:
        return node.builder.codecs.of(stream.item_type).dump(value, f"the item for stream {stream.name!r}")
    except SerializationError as error:
        raise permanent(error) from None


class Output:
    """A run has one write under way at a time, which keeps its items in order. Only `of` and `add` are thread-safe."""

    def __init__(self, run: OutputOwner) -> None:
        self._run = run
        self._loop = run.node.steps.loop
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._shares: dict[Emitter, dict[str, _Share]] = {}  # of the attempts that have no verdict yet
        self._newest: dict[str, _Buffered] = {}  # by stream: the chunk that further items of its attempt may join
        self._buffer: deque[_Buffered] = deque()
        self._weight = 0  # of the buffer and the write that is under way
        self._attempts = self._serial = self._stored_serial = 0
        self._writing = False
        self._waiters: deque[tuple[int, asyncio.Future[BaseException | None]]] = deque()
        self._error: BaseException | None = None

    @classmethod
    def of(cls, run: OutputOwner) -> Output:
        """The run's output, which is made when first needed."""
        if run.output is None:
            with _creating:
                run.output = run.output or cls(run)
        return run.output

    def add(self, emitter: Emitter, stream: Stream[Any], text: str) -> None:
        if not self._run.writes:
            return
        weight = len(text) + ITEM_WEIGHT
        with self._lock:
            if self._weight + weight > MAX_BUFFER:
                self._wait_for_room(stream, weight)
            if self._error is not None:
                raise self._error
            if emitter._ended or self._run.reported:
                raise UsageError(f"cannot emit to stream {stream.name!r}: this attempt of {_named(emitter)} is over")
            share = self._share(emitter, stream)
            if stream.keep is None and (share.items >= MAX_ITEMS or share.characters + len(text) > MAX_CHARACTERS):
                limit = f"at most {MAX_ITEMS:,} items and {MAX_CHARACTERS // 2**20:,} MB"
                raise permanent(StreamFull(f"one attempt may add {limit} to stream {stream.name!r}. Use more steps"))
            share.items += 1
            share.characters += len(text)
            chunk = self._newest.get(stream.name)
            if chunk is None or chunk.share is not share or chunk.weight + weight > CHUNK_WEIGHT:
                self._serial += 1
                chunk = self._newest[stream.name] = _Buffered(share, self._serial)
                self._buffer.append(chunk)
            chunk.texts.append(text)
            chunk.weight += weight
            self._weight += weight
            if self._writing:
                return
            self._writing = True
        if running_loop() is self._loop:
            self._run.branches.begin_write()
            self._loop.call_soon(self._write)  # so that the items of this turn of the loop go together
        else:
            self._loop.call_soon_threadsafe(self._begin)

    def close(self, step: str, fate: Fate) -> Emitted | None:
        """The effect for the record that ends the step's present attempt. Its earlier attempts never count."""
        run, verdicts = self._run, []
        with self._lock:
            emitters = [emitter for emitter in self._shares if emitter.name == step]
            for emitter in emitters:
                its_fate: Fate = "void" if emitter._ended else fate
                emitter._ended = True
                shares = self._shares.pop(emitter).items()
                verdicts += [
                    Verdict(run.id, name, run.number, share.attempt, its_fate)
                    for name, share in shares
                    if share.stream.keep is None
                ]
        return Emitted(self._stored(), verdicts) if emitters else None

    def single(self, step: str, stream: Stream[Any], text: str) -> Emitted:
        """The effect for the record of a `job.emit`."""
        return Emitted(self._stored(), item=SingleItem(self._run.id, stream.name, stream.keep, step, packed([text])))

    async def flush(self) -> None:
        """Returns once all that was emitted so far is stored."""
        await Emitted(self._stored()).items_stored()

    def _share(self, emitter: Emitter, stream: Stream[Any]) -> _Share:
        if (shares := self._shares.get(emitter)) is None:
            shares = self._shares[emitter] = {}
        if (share := shares.get(stream.name)) is None:
            self._attempts += 1
            share = shares[stream.name] = _Share(stream, emitter.name, self._attempts)
        elif share.stream.keep != stream.keep:
            raise permanent(UsageError(f"stream {stream.name!r} is declared twice, with different keep="))
        return share

    def _wait_for_room(self, stream: Stream[Any], weight: int) -> None:
        """An empty buffer takes an item of any size. On the event loop, waiting would keep the buffer from emptying."""
        timeout = 0 if running_loop() is self._loop else ROOM_TIMEOUT
        if not self._room.wait_for(lambda: not self._weight or self._weight + weight <= MAX_BUFFER, timeout):
            raise StreamFull(
                f"cannot emit to stream {stream.name!r}: {MAX_BUFFER // 2**20} MB of this job's items are waiting "
                "to be stored. The database is slow or out of reach, or the step emits without ever awaiting"
            )

    def _stored(self) -> asyncio.Future[BaseException | None]:
        """Resolves, with the error if there is one, once the chunks that exist now are stored."""
        future = self._loop.create_future()
        self._waiters.append((self._serial, future))
        self._tell_waiters()
        return future

    def _tell_waiters(self) -> None:
        while self._waiters and self._waiters[0][0] <= self._stored_serial:
            self._waiters.popleft()[1].set_result(self._error)

    def _begin(self) -> None:
        self._run.branches.begin_write()
        self._write()

    def _write(self) -> None:
        run, taken, weight = self._run, [], 0
        with self._lock:
            while self._buffer and weight < WRITE_WEIGHT:
                taken.append(chunk := self._buffer.popleft())
                weight += chunk.weight
                if self._newest.get(chunk.share.stream.name) is chunk:
                    del self._newest[chunk.share.stream.name]
            self._writing = bool(taken)
        if not taken:
            run.branches.end_write()
            return
        written = run.node.steps.emit([self._chunk(each) for each in taken], weight)
        written.add_done_callback(lambda _: self._written(taken, weight, written))

    def _chunk(self, buffered: _Buffered) -> Chunk:
        run, share, stream = self._run, buffered.share, buffered.share.stream
        texts = buffered.texts if stream.keep is None else buffered.texts[-stream.keep :]
        fields = buffered.serial, stream.name, stream.keep, share.step, share.attempt
        return Chunk(run.id, run.number, *fields, len(texts), packed(texts))

    def _written(self, chunks: list[_Buffered], weight: int, answer: asyncio.Future[bool]) -> None:
        run = self._run
        with self._lock:
            self._weight -= weight
            self._stored_serial = chunks[-1].serial
            self._error = answer.exception()
            if self._error is not None:  # later items must not be stored after a gap
                self._buffer.clear()
                self._weight, self._stored_serial = 0, self._serial
            self._room.notify_all()
        self._tell_waiters()
        if self._error is None and not answer.result():
            run.hand_back()
        elif self._error is None and run.node.observers:
            for chunk in chunks:
                emitted = ItemsEmitted(run.id, run.handler.job.name, chunk.share.stream.name, len(chunk.texts))
                run.node.observers.tell(emitted)
        self._write()


def close_attempt(run: OutputOwner, step: str, kept: bool, interrupted: bool = False) -> Emitted | None:
    """As `Output.close`, for a run that may have emitted nothing."""
    if run.output is None:
        return None
    return run.output.close(step, "void" if not kept else "interrupted" if interrupted else "kept")


def _named(emitter: Emitter) -> str:
    return "the handler" if emitter.name == HANDLER_STEP else f"step {emitter.name!r}"
