"""Taking an exception to another process with its type, its text and its traceback, although pickle may refuse it."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from bikesched._base.errors import ErrorInfo
from bikesched._base.odd_exceptions import attribute, type_name
from bikesched._run.workers.crossing import dump


def dump_exception(error: BaseException) -> bytes:
    """Takes the first way to make a copy that has the same name and text."""
    info = ErrorInfo.of(error)
    for make_copy in _ways_to_copy(error, info):
        with suppress(BaseException):  # each way runs the exception's own code
            copy = pickle.loads(data := dump(make_copy))()
            if type_name(copy) == type_name(error) and ErrorInfo.of(copy).message == info.message:
                return dump((info, data))
    return dump((info, b""))


def load_exception(data: bytes, origin: str) -> BaseException:
    info, make_copy = pickle.loads(data)
    try:
        error: BaseException = pickle.loads(make_copy)()
    except Exception:  # its class may be one that only the other process can import
        error = _lookalike(Exception, info.type, info.message, {})
    attribute(error, "__dict__")["__notes__"] = [f"The traceback in {origin}:\n{info.traceback}"]
    return error


def _ways_to_copy(error: BaseException, info: ErrorInfo) -> Iterator[Callable[[], BaseException]]:
    yield partial(_itself, error)
    attributes = {name: value for name, value in attribute(error, "__dict__").items() if _crosses(value)}
    yield partial(_without_init, type(error), attribute(error, "args"), attributes)
    for base in type(error).__mro__:
        if issubclass(base, BaseException):
            yield partial(_lookalike, base, info.type, info.message, attributes)


def _crosses(value: object) -> bool:
    with suppress(BaseException):
        pickle.loads(dump(value))
        return True
    return False


def _itself(error: BaseException) -> BaseException:
    return error


def _without_init(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """Pickle calls `__init__` with `args`, which most exceptions that have their own `__init__` do not take."""
    error = kind.__new__(kind, *args)
    attribute(error, "__dict__").update(attributes)
    return error


def _lookalike(base: type[BaseException], name: str, message: str, attributes: dict[str, Any]) -> BaseException:
    kind = type(name, (base,), {"__str__": lambda _: message, "__module__": base.__module__})
    return _without_init(kind, (message,), attributes)
