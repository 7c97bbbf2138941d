"""How functions and values cross between a node and its worker processes: pickled, with functions by their names."""

from __future__ import annotations

import importlib
import io
import pickle
import struct
import sys
from functools import reduce
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import FunctionType
from typing import Any, NamedTuple

from bikesched._base.errors import BikeschedError, ErrorInfo, SerializationError
from bikesched._base.odd_exceptions import attribute
from bikesched._model.typed import TypedJob
from bikesched._run.outcome import permanent

# A message is a kind, a length, and a pickle of that length.
HEADER = struct.Struct("!cQ")
CALL, VALUE, ERROR, LOG = b"c", b"v", b"e", b"l"

# As in multiprocessing, a worker imports the node's script under this name, which skips its `if __name__` block.
SCRIPT = "__mp_main__"

ADVICE = (
    "A function or a class crosses by its name, so define it at the top level of a module. Other values are pickled"
)


class ThisProcess:
    is_worker = False
    imports_script = False


class Module(NamedTuple):
    """Where the node has found a module."""

    name: str
    file: str | None
    package: str | None

    @classmethod
    def named(cls, name: str) -> Module:
        module = sys.modules.get(name)
        return cls(name, getattr(module, "__file__", None), getattr(module, "__package__", None))


class _Pickler(pickle.Pickler):
    modules: set[str]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType or issubclass(type(value), type):
            self.modules.add(value.__module__)
            # The decorator of a handler has put the job in the place of its function.
            name = value.__module__, value.__qualname__
            if type(job := _find(*name)) is TypedJob and job._fn is value:
                return _handler_named, name
        return NotImplemented


def dump(value: object, modules: set[str] | None = None) -> bytes:
    """Adds to `modules` those that loading the value needs."""
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.modules = set() if modules is None else modules
    pickler.dump(value)
    return file.getvalue()


def cannot_cross(what: str, error: BaseException) -> SerializationError:
    refusal = SerializationError(f"{what} cannot cross between processes: {ErrorInfo.of(error)}. {ADVICE}")
    refusal.__cause__ = error
    return permanent(refusal)


def outcome_lost(error: BikeschedError) -> BikeschedError:
    """Mark an error after which a function may have had its effect, since it is not one that the function raised."""
    error.__dict__["_outcome_lost"] = True
    return error


def is_outcome_lost(error: BaseException) -> bool:
    return "_outcome_lost" in attribute(error, "__dict__")


def import_modules(modules: list[Module]) -> None:
    """In a worker. A module that no name leads to, such as a script or one of pytest's, is loaded from its file."""
    for module in modules:
        if module.name in ("__main__", SCRIPT):
            _import_script(module)
            continue
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            if module.file is None or not f"{module.name}.".startswith(f"{error.name}."):
                raise
            _load_file(module.name, module.file, module.package)


def _import_script(script: Module) -> None:
    if ThisProcess.imports_script or getattr(sys.modules.get(SCRIPT), "__file__", "") == script.file:
        return
    if script.file is None:
        raise ImportError("__main__ has no file, as in an interactive session or a notebook")
    ThisProcess.imports_script = True
    try:
        _load_file(SCRIPT, script.file, script.package)
    finally:
        ThisProcess.imports_script = False


def _load_file(name: str, file: str, package: str | None) -> None:
    spec = spec_from_file_location(name, file, loader=(loader := SourceFileLoader(name, file)))
    assert spec is not None
    parent = name
    while parent := parent.rpartition(".")[0]:  # pickle imports the packages above a module
        sys.modules.setdefault(parent, module_from_spec(ModuleSpec(parent, None, is_package=True)))
    module = sys.modules[name] = module_from_spec(spec)
    module.__package__ = package
    if name == SCRIPT:  # before it runs, since importing multiprocessing makes SCRIPT an alias of __main__
        sys.modules["__main__"] = module
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _find(module: str, name: str) -> Any:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _handler_named(module: str, name: str) -> Any:
    if type(job := _find(module, name)) is not TypedJob:
        raise AttributeError(f"importing module {module!r} does not declare the handler {name!r}")
    return job.fn
