"""A blocking transaction that the event loop directs."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from bikesched._store.adapter import Adapter, Row

if TYPE_CHECKING:
    from bikesched._store.psycopg_adapter import BlockingAdapter

T = TypeVar("T")
BlockingTransaction = AbstractContextManager[tuple[object, "BlockingAdapter"]]

THREAD_NAME = "bikesched-transaction"
_ENDED = "the step's transaction has ended"


class _RolledBack(Exception):
    """Leaves the blocking transaction's block without a commit."""


class TransactionThread(Adapter):
    """Everything from BEGIN to COMMIT runs in order on one thread, the step's function too.

    Django's connections belong to a thread. And a function that is given up on cannot be stopped, so its transaction
    must outlast it: its next statement would otherwise commit by itself. The thread is not one of the node's, since
    those may all be waiting for this transaction's locks.
    """

    _adapter: BlockingAdapter

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._stack = ExitStack()
        self._last: Future[Any] = Future()
        self._ended = False
        self._lock = threading.Lock()
        self._held = False  # the connection is in the transaction, and not yet back in its pool
        self._interrupting = threading.Lock()
        threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()

    @classmethod
    @asynccontextmanager
    async def inside(cls, transaction: BlockingTransaction) -> AsyncIterator[tuple[object, TransactionThread]]:
        """Gives what the transaction gives, and commits it unless the block raises."""
        thread = cls()
        try:
            yield await thread._run(thread._begin, transaction), thread
            await thread._run(thread._stack.close)
        except Exception:
            if thread._last.done():
                with suppress(Exception):
                    await thread._run(thread._roll_back)
            raise
        finally:
            thread._end()

    def call(self, fn: Callable[..., T], *args: object) -> T:
        """From another thread: run the function in the transaction's, and wait for it."""
        called: Future[T] = self._submit(self._call_if_held, fn, args)
        return called.result()

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        return await self._run(self._adapter.rows, sql, arguments)

    def transaction(self) -> AbstractAsyncContextManager[None]:
        raise RuntimeError(_ENDED)

    def get_settings(self) -> object:
        return self._adapter.get_settings()

    def is_in_transaction(self) -> bool:
        return self._adapter.is_in_transaction()

    def is_busy(self) -> bool:
        return self._adapter.is_busy()

    def terminate(self) -> None:
        self._adapter.terminate()

    def _begin(self, transaction: BlockingTransaction) -> object:
        theirs, self._adapter = self._stack.enter_context(transaction)
        self._stack.callback(self._release)
        self._held = True
        return theirs

    def _call_if_held(self, fn: Callable[..., T], args: tuple[object, ...]) -> T:
        if not self._held:
            raise RuntimeError(_ENDED)
        return fn(*args)

    def _release(self) -> None:
        with self._interrupting:
            self._held = False

    def _roll_back(self) -> None:
        with suppress(Exception), self._stack:
            raise _RolledBack

    def _end(self) -> None:
        with self._lock:
            self._ended = True
            self._calls.put(None)
        if not self._last.done():  # its locks must not wait for a function that may never return
            threading.Thread(target=self._interrupt, name="bikesched-transaction-end", daemon=True).start()

    def _interrupt(self) -> None:
        with self._interrupting:
            if self._held:
                self._adapter.interrupt()

    def _run(self, fn: Callable[..., T], *args: object) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._submit(fn, *args))

    def _submit(self, fn: Callable[..., T], *args: object) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._ended:
                raise RuntimeError(_ENDED)
            self._last = future
            self._calls.put((partial(copy_context().run, fn, *args), future))
        return future

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
        self._roll_back()
