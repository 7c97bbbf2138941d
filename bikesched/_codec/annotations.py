"""What a callable says about itself: its result's type, its first parameter's type, and whether it is async."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, Never, NoReturn, Self, TypeVar, get_args, get_origin, get_type_hints

from bikesched._base.errors import InvalidArgument

# From Python 3.14, reading one annotation of a function evaluates them all, which fails if any names a type that is
# imported under TYPE_CHECKING. These two readers leave such a name as a forward reference.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _read_annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    read_signature = inspect.signature
    _read_annotations = inspect.get_annotations

_CACHE_SIZE = 4096
_MAX_WRAPPERS = 100


class _Resolved(NamedTuple):
    code: CodeType  # held so that its id is not reused
    written: object
    annotation: Any


# By code, which every closure and lambda from one definition shares, so that none of them is kept alive.
_results: dict[int, _Resolved] = {}


def is_async(fn: Callable[..., object]) -> bool:
    """Whether calling `fn` only makes a coroutine.

    A plain wrapper around a coroutine function is not async: it may block, or run the coroutine itself.
    """
    while type(fn) is not FunctionType:
        inner = _called_by(fn)
        if inner is None:
            return inspect.iscoroutinefunction(fn)
        if not isinstance(fn, partial | MethodType) and inspect.iscoroutinefunction(fn):
            return True
        fn = inner
    return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)


def result_annotation(fn: Callable[..., object]) -> Any:
    """The type of what `fn` gives once awaited. `Any` if it does not say, or names a type that cannot be found."""
    target = fn if type(fn) is FunctionType and not fn.__dict__ else _innermost(fn)
    if type(target) is not FunctionType:
        return target if isinstance(get_origin(target) or target, type) else Any
    try:
        written = target.__annotations__.get("return", Any)  # much faster than the reader, and every step comes here
    except Exception:
        written = _read_annotations(target).get("return", Any)
    known = _results.get(id(target.__code__))
    if known is None or (known.written is not written and known.written != written):
        try:
            annotation = _awaited(_resolve(written, target))
        except Exception:
            annotation = Any
        if len(_results) >= _CACHE_SIZE:
            _results.clear()
        known = _Resolved(target.__code__, written, annotation)
        if not _may_name_a_local(written, target):
            _results[id(target.__code__)] = known
    return _owner(fn) if known.annotation is Self else known.annotation


def first_parameter_annotation(fn: Callable[..., object]) -> Any:
    """The type of the first argument that `fn` is called with, or `Any` if it does not say."""
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    try:
        first = next(iter(read_signature(fn).parameters.values()), None)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the parameters of {name} cannot be read: {error}") from None
    if first is None or first.annotation is first.empty:
        return Any
    try:
        return _resolve(first.annotation, _innermost(fn))
    except Exception as error:
        raise InvalidArgument(
            f"the annotation {first.annotation!r} of {name}'s parameter {first.name!r} cannot be resolved: {error}. "
            "Define or import its types at module level, before the function and not under TYPE_CHECKING"
        ) from None


def _called_by(fn: Any) -> Any:
    """What a partial, a method or a callable object hands the call to. None for anything else."""
    if isinstance(fn, partial):
        return fn.func
    if isinstance(fn, MethodType):
        return fn.__func__
    call = type(fn).__call__
    return call if type(call) is FunctionType and not isinstance(get_origin(fn) or fn, type) else None


def _innermost(fn: Any) -> Any:
    for _ in range(_MAX_WRAPPERS):
        inner = fn.__func__ if type(fn) is MethodType else getattr(fn, "__wrapped__", None)
        if inner is None and (type(fn) is FunctionType or (inner := _called_by(fn)) is None):
            break
        fn = inner
    return fn


def _owner(fn: Any) -> Any:
    """The class that `Self` stands for."""
    while isinstance(fn, partial):
        fn = fn.func
    if not isinstance(fn, MethodType):
        return Any
    return fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)


def _may_name_a_local(written: object, function: FunctionType) -> bool:
    """Whether closures from one definition may mean different classes by the same string."""
    names = function.__code__.co_freevars
    return isinstance(written, str) and any(
        name in written and isinstance(_local_names(function).get(name), type) for name in names
    )


def _local_names(function: Any) -> dict[str, Any]:
    """Its type parameters, and the variables of enclosing functions that its body uses."""
    names = {parameter.__name__: parameter for parameter in getattr(function, "__type_params__", ())}
    if type(function) is FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                names[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
    return names


def _resolve(written: object, function: Any) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    namespace = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    only_this = SimpleNamespace(__annotations__={"it": written})
    return get_type_hints(only_this, namespace, _local_names(function), include_extras=True)["it"]


def _awaited(annotation: Any) -> Any:
    origin = get_origin(annotation) or annotation
    if origin in (Awaitable, Coroutine) or (isinstance(origin, type) and hasattr(origin, "add_done_callback")):
        arguments = get_args(annotation)
        return _awaited(arguments[-1]) if arguments else Any
    if isinstance(annotation, TypeVar) or annotation in (NoReturn, Never):
        return Any
    if get_origin(annotation) and (parameters := getattr(annotation, "__parameters__", ())):
        return annotation[(Any,) * len(parameters)]
    return annotation
