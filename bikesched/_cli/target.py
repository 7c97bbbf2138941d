"""Which database a command works on."""

import importlib
import os
import sys
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from bikesched import Bikesched, InvalidArgument, Serializer
from bikesched._app.internal import override

Dsn = Annotated[str | None, typer.Option(metavar="DSN", help="The database. Default: BIKESCHED_DSN.")]
Schema = Annotated[str | None, typer.Option(metavar="NAME", help="Where the tables are. Default: the connection's.")]
App = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:NAME", envvar="BIKESCHED_APP", help="Use the database, types and serializer of this Bikesched."
    ),
]
Application = Annotated[
    str, typer.Argument(metavar="MODULE:NAME", envvar="BIKESCHED_APP", help="Such as shop.jobs:bikesched.")
]


@dataclass
class Target:
    dsn: Dsn = None
    schema: Schema = None
    app: App = None

    def bikesched(
        self, serializer: Serializer | None = None, listen_dsn: str | None = None, **settings: Any
    ) -> Bikesched:
        """Not yet started. The settings that are given override the application's."""
        given = {name: value for name, value in {"schema": self.schema, **settings}.items() if value is not None}
        bikesched = Bikesched(serializer=serializer) if self.app is None else _load(self.app)
        override(bikesched, self.dsn, listen_dsn, given)
        return bikesched

    def client(self, serializer: Serializer | None = None) -> Bikesched:
        """A client that runs no jobs and creates no tables, so that a mistaken DSN or schema is an error."""
        return self.bikesched(serializer, work=False, migrate=False)


def module_and_attribute(path: str) -> tuple[str, str]:
    module_name, _, attribute = path.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not attribute.isidentifier() or not module_name or module_name.startswith("."):
        raise InvalidArgument(f"name the application as MODULE:NAME, such as shop.jobs:bikesched, not {path!r}")
    return module_name, attribute


def _load(path: str) -> Bikesched:
    module_name, attribute = module_and_attribute(path)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # from inside the application, where a traceback helps
        raise InvalidArgument(f"there is no module {module_name!r} in {os.getcwd()} or on Python's path") from None
    if not isinstance(found := getattr(module, attribute, None), Bikesched):
        others = [name for name, value in vars(module).items() if isinstance(value, Bikesched)]
        hint = f"; try {module_name}:{others[0]}" if others else ""
        raise InvalidArgument(f"module {module_name!r} has no Bikesched named {attribute!r}{hint}")
    return found
