"""Looking at a user's exception without running its code.

Its class may override `__class__`, `__dict__`, `__getattr__`, `__bool__` and the rest, and any of them may raise.
"""

from __future__ import annotations

from typing import Any


def is_a(error: BaseException, kinds: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, which would also ask the exception for its `__class__`."""
    return issubclass(type(error), kinds)


def attribute(error: BaseException, name: str) -> Any:
    """What the interpreter keeps under a name such as `__cause__`, `__traceback__` or `__dict__`."""
    return vars(BaseException)[name].__get__(error)


def type_name(error: BaseException) -> str:
    return plain(vars(type)["__name__"].__get__(type(error)))


def plain(text: str) -> str:
    """The text without the methods of a subclass of `str`."""
    return str.__str__(text)


def members(error: BaseException) -> tuple[BaseException, ...]:
    """The exceptions in a group. Any other exception has none."""
    return vars(BaseExceptionGroup)["exceptions"].__get__(error) if is_a(error, BaseExceptionGroup) else ()


def leaves(error: BaseException) -> list[BaseException]:
    """The exception itself or, for a group of any depth, those in it that are no groups, each once."""
    found, seen, stack = [], set(), [error]
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            if inner := members(each):
                stack += reversed(inner)
            else:
                found.append(each)
    return found


def is_frozen(error: BaseException) -> bool:
    """Whether it refuses to have its traceback read or set, as a frozen dataclass does with the latter.

    `contextlib` does both, and so replaces such an exception by the refusal.
    """
    try:
        error.__traceback__ = error.__traceback__
    except BaseException:
        return True
    return False
