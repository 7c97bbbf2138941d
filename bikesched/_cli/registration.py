"""Registers commands with typer. A command may be async, and may take a dataclass of shared options."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import is_dataclass
from typing import Any

import typer

Command = Callable[..., Coroutine[Any, Any, None] | None]


def group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # which would take longer to load than the rest of --help
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def add_commands(app: typer.Typer, *functions: Command) -> typer.Typer:
    for function in functions:
        app.command(function.__name__.rstrip("_").replace("_", "-"), help=function.__doc__)(_flattened(function))
    return app


def _flattened(function: Command) -> Callable[..., None]:
    """The function as typer needs it: not async, and with each dataclass's fields as parameters of their own."""
    parameters = inspect.signature(function).parameters
    shared: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(options).parameters for name, options in shared.items()}

    def command(context: typer.Context, **values: Any) -> None:
        values |= {name: value for name, value in context.find_root().params.items() if values.get(name, "") is None}
        for name, options in shared.items():
            values[name] = options(**{field: values.pop(field) for field in fields[name]})
        if (coroutine := function(**values)) is not None:
            asyncio.run(coroutine)

    flat = [inspect.signature(command).parameters["context"]]
    flat += [p for name, p in parameters.items() if name not in shared]
    flat += [p for of_one in fields.values() for p in of_one.values()]
    vars(command)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    command.__annotations__ = {p.name: p.annotation for p in flat}
    return command
