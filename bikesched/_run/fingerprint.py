"""What a handler's code consists of, which tells whether a deploy has changed it."""

from __future__ import annotations

import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

from bikesched._base.arguments import MAX_NAME

_CONSTANTS = (str, bytes, int, bool, NoneType)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(handler: object) -> str:
    """Covers the handler, and the application's functions, classes and constants that it refers to, at any depth.

    It leaves out line numbers and libraries. Of lists and dicts it has the strings, which may name steps. Those can
    change while the process runs, so they are read once, when the node starts and asks for the `literals`.
    """
    return _fingerprint(_ById(handler))


def short_fingerprint(handler: object) -> str:
    """The start of the `fingerprint`. It covers only the strings that may name steps, and so is quick to compute."""
    return sha256(repr([sorted(strings) for strings in _strings(_ById(handler))]).encode()).hexdigest()[:8]


def literals(handler: object) -> frozenset[str]:
    """The strings from which the handler may make the names of steps. Only a coroutine function can call a step."""
    return _strings(_ById(handler)).literals


def spells_out(handler: object, name: str) -> bool:
    """Whether the name is one of the handler's literals, and in none of the lists and dicts that it refers to."""
    strings = _strings(_ById(handler))
    return name in strings.literals and name not in strings.in_tables


def refers_to(function: object, names: set[str], handler: object) -> bool:
    """Whether all of these names occur in a function of that handler, or in the application's code that it uses."""
    return names.issubset(_constants(function, _parts_with_attributes, handler))


class _ById:
    """A cache key for a callable, which need not be hashable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ById) and other.value is self.value


@lru_cache(maxsize=1024)
def _fingerprint(handler: _ById) -> str:
    parts = _constants(handler.value, _parts, handler.value)
    return short_fingerprint(handler.value) + sha256("".join(map(repr, parts)).encode()).hexdigest()[:8]


class _Strings(NamedTuple):
    literals: frozenset[str]
    in_tables: frozenset[str]  # in the lists and dicts that the handler refers to


@lru_cache(maxsize=1024)
def _strings(handler: _ById) -> _Strings:
    tables: list[object] = []

    def parts_noting_tables(value: Any, package: str) -> Iterator[object]:
        if type(value) in (dict, list):
            tables.append(value)
        return _parts_that_name_steps(value, package)

    in_code = _names_among(_constants(handler.value, parts_noting_tables, handler.value))
    return _Strings(in_code, _names_among(_constants(tables, _members, handler.value)))


def _names_among(constants: Iterator[object]) -> frozenset[str]:
    return frozenset(each for each in constants if isinstance(each, str) and 0 < len(each) <= MAX_NAME)


def _constants(start: Any, parts: Callable[[Any, str], Iterator[object]], handler: Any) -> Iterator[object]:
    package = _package(getattr(inspect.unwrap(handler), "__module__", None))
    seen, todo = {}, [start]
    while todo:
        value = todo.pop()
        if type(value) in _CONSTANTS:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # kept, so that its id is not used again
            todo += parts(value, package)


def _members(value: Any, package: str) -> Iterator[object]:
    if type(value) is dict:
        yield from list(value.items())
    elif type(value) in (list, tuple):
        yield from tuple(value)


def _parts_with_attributes(value: Any, package: str) -> Iterator[object]:
    """It also follows an application's object to those that it holds, as from a gateway to its client."""
    yield from _parts(value, package)
    if not issubclass(kind := type(value), type) and _is_application(kind.__module__, package):
        with suppress(AttributeError):  # it has slots
            yield from list(object.__getattribute__(value, "__dict__").values())


def _parts_that_name_steps(value: Any, package: str) -> Iterator[object]:
    """It does not follow what a blocking function refers to, which could be most of the application."""
    kind = type(value)
    if kind is CodeType:
        yield from value.co_consts
    elif kind is FunctionType and not inspect.iscoroutinefunction(value):
        yield getattr(value, "__wrapped__", None)
        if _is_application(value.__globals__.get("__name__"), package):
            yield from (value.__code__, value.__defaults__)
    elif issubclass(kind, Enum):
        yield value.value
    elif kind is not frozenset:
        yield from _parts(value, package)


def _parts(value: Any, package: str) -> Iterator[object]:
    # By type, since isinstance() asks an object for its __class__, and that runs the code of a lazy proxy.
    kind = type(value)
    if kind is FunctionType:
        yield from _function_parts(value, package)
    elif kind is CodeType:
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif kind is tuple:
        yield from value
    elif kind is frozenset:
        yield from sorted(repr(member) for member in value if type(member) in _CONSTANTS)
    elif kind is dict:  # as a table of functions
        yield from (member for member in list(value.values()) if type(member) is FunctionType)
    elif kind is partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif not issubclass(kind, type):
        yield kind
    elif _is_application(value.__module__, package):
        yield from value.__bases__
        yield from (member for name, member in vars(value).items() if name[:2] != "__" or type(member) is FunctionType)


def _function_parts(function: FunctionType, package: str) -> Iterator[object]:
    if not _is_application(function.__globals__.get("__name__"), package):
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values())
    names = list(dict.fromkeys(_names(function.__code__)))
    # A name in the code may be a global, a module that the function imports, or an attribute of one of those modules.
    found = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            found.append(cell.cell_contents)
    modules = set()
    for value in found:
        if type(value) is not ModuleType:
            yield from () if value is None else (value,)
        elif value not in modules and _is_application(value.__name__, package):
            modules.add(value)
            found += [vars(value).get(name) for name in names]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names(constant)


def _is_application(module: str | None, package: str) -> bool:
    """The handler's own package counts even where it is installed among the libraries."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or _LIBRARY_FOLDERS[0]
    return _package(module) == package or not (_package(module) == "bikesched" or file.startswith(_LIBRARY_FOLDERS))


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]
