"""Making blocking methods of async ones."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypedDict, TypeVar

from bikesched._app import bridge
from bikesched._app.client import Client
from bikesched._store.callers import blocking_adapter

A = ParamSpec("A")
R = TypeVar("R")
T = TypeVar("T")
Target = TypeVar("Target", covariant=True)


class Joining(TypedDict, total=False):
    connection: object  # a psycopg `Connection`, a SQLAlchemy `Session` or `Connection`, or Django's `connection`


class BlockingWrapper(Generic[Target]):
    """Wraps an async object. `target` looks that up for each call, because the node may have been restarted."""

    def __init__(self, client: Client, target: Callable[[Client], Target]) -> None:
        self._client = client
        self._target = target

    def _call(self, method: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object) -> R:
        run: Callable[[Client, bridge.Operation[R]], R] = bridge.call
        if "connection" in (getattr(method, "__kwdefaults__", None) or ()):
            given = kwargs.get("connection")
            if (connection := self._open_transaction() if given is None else given) is not None:
                kwargs["connection"], run = blocking_adapter(connection), bridge.call_in_this_thread
        return run(self._client, lambda started: method(self._target(started), *args, **kwargs))

    def _iterate(self, method: Callable[[Target], AsyncIterator[R]]) -> Iterator[R]:
        """The async iterator, but blocking. One that is dropped half-way is closed by its event loop."""

        async def begin(target: Any) -> AsyncIterator[R]:
            return method(target)

        def values(source: AsyncIterator[R]) -> Iterator[R]:
            while (value := self._call(lambda _: anext(source, None))) is not None:
                yield value

        return values(self._call(begin))

    def _open_transaction(self) -> object:
        find = self._client._open_transaction
        return None if find is None else find()


def blocking(method: Callable[Concatenate[T, A], Awaitable[R]]) -> Callable[Concatenate[BlockingWrapper[T], A], R]:
    """The method with its signature and docstring, but blocking."""

    @wraps(method)
    def blocks(self: BlockingWrapper[T], /, *args: A.args, **kwargs: A.kwargs) -> R:
        return self._call(method, *args, **kwargs)

    return blocks
