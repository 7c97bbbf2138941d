"""The internal API: what the command line, the web UI, the test harness and `contrib` need beyond the public one.

They may import values, checks and typed store functions straight from the lower layers. Whatever they need of a
`Bikesched`'s private state is here. None of it is promised to users.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from bikesched._app.bikesched import Bikesched
from bikesched._app.config import Config, dsn_from_environment
from bikesched._app.lifecycle import Lifecycle
from bikesched._app.retrying import WrittenResult
from bikesched._base.errors import InvalidArgument
from bikesched._model.admin import ACTS_ON, Action, short_id, without_envelope
from bikesched._model.info import EXACT_UP_TO
from bikesched._model.observations import Observer
from bikesched._model.settings import Settings, schema_of
from bikesched._model.typed import TypedJob
from bikesched._node.node import Node
from bikesched._run.node_context import Middleware
from bikesched._store.connector import Connector
from bikesched._store.dsn import parse_dsn
from bikesched._store.dsn_syntax import without_passwords
from bikesched._store.own_transaction import own_transaction
from bikesched._store.release import release
from bikesched._store.scripts import install_script, upgrade_statement
from bikesched._store.session import DRIVER_ERRORS, Connection

__all__ = [
    "ACTS_ON",
    "DRIVER_ERRORS",
    "EXACT_UP_TO",
    "Action",
    "Connection",
    "WrittenResult",
    "conceals",
    "has_handler",
    "lifecycle_of",
    "listen_connector",
    "node_of",
    "override",
    "payload_type_of",
    "reconfigured",
    "schema_script",
    "schema_version",
    "settings_of",
    "short_id",
    "transaction",
    "typed_job_of",
    "without_envelope",
    "without_passwords",
]


def lifecycle_of(bikesched: Bikesched) -> Lifecycle:
    """The object that holds its config, and starts and stops its node."""
    return bikesched._lifecycle


def settings_of(bikesched: Bikesched) -> Settings:
    return bikesched._lifecycle.config.settings


def node_of(bikesched: Bikesched) -> Node:
    """Its started node. Raises `UsageError` if it has none on this event loop."""
    return bikesched._lifecycle.node()


def conceals(bikesched: Bikesched) -> bool:
    """Whether it has a serializer of the user's own, so that the text of errors must stay out of logs and traces."""
    return bikesched._builder.codecs.texts.conceals


def has_handler(bikesched: Bikesched, name: str) -> bool:
    """Whether it has a handler of that name, also if no node has worked with it yet."""
    return bikesched._typed_job(name) is not None


def payload_type_of(bikesched: Bikesched, name: str) -> object:
    """The type to parse a job's payload into when it is given as text. `Any` if the job has no handler here."""
    job = bikesched._typed_job(name)
    return Any if job is None else job.payload_type


def typed_job_of(bikesched: Bikesched, name: str) -> TypedJob[Any, Any]:
    """The job of its handler with that name or, if it has none, a job of that name with any payload."""
    return bikesched._typed_job(name) or TypedJob(name, Any, Any)


def override(bikesched: Bikesched, dsn: str | None, listen_dsn: str | None, settings: Mapping[str, Any]) -> None:
    """Replace what the application chose by a command's options. `settings` are arguments of `Bikesched`."""
    config, checked = bikesched._lifecycle.config, settings_of(Bikesched(**settings))
    config = replace(config, settings=replace(config.settings, **{name: getattr(checked, name) for name in settings}))
    if dsn is not None:
        config = replace(config, source=parse_dsn(dsn, "--dsn"), listen_dsn=None)
    elif config.source is None and not dsn_from_environment():
        raise InvalidArgument("no database: pass --dsn, or set BIKESCHED_DSN")
    if listen_dsn is not None:
        config = replace(config, listen_dsn=parse_dsn(listen_dsn, "--listen-dsn"))
    bikesched._lifecycle.config = config


@contextmanager
def reconfigured(
    bikesched: Bikesched, config: Config, observer: Observer, middleware: Middleware | None
) -> Iterator[None]:
    """Give a stopped instance another config, one more observer and an outermost middleware, until the block ends."""
    lifecycle = bikesched._lifecycle
    with ExitStack() as undo:
        # The blocking face connects on first use, and those connections must not outlive the config they came from.
        bikesched.sync.stop()
        undo.callback(bikesched.sync.stop)
        undo.callback(setattr, lifecycle, "config", lifecycle.config)
        lifecycle.config = config
        undo.callback(lifecycle.application.observers.remove, bikesched.observe(observer))
        if middleware is not None:
            bikesched._middleware.insert(0, middleware)
            undo.callback(bikesched._middleware.remove, middleware)
        yield


def schema_version() -> int:
    """The version of the tables that this release installs."""
    return release().version


def schema_script(schema: str | None, upgrade: bool) -> str:
    """The SQL that installs the tables in an empty schema or, with `upgrade`, in a schema of any version."""
    schema = None if schema is None else schema_of(schema)
    return f"{upgrade_statement(schema)};" if upgrade else f"BEGIN;\n{install_script(schema)}COMMIT;"


def transaction(bikesched: Bikesched) -> AbstractAsyncContextManager[Connection]:
    """A transaction on a new connection to a started instance's database. It commits unless the block raises."""
    return own_transaction(node_of(bikesched).database.connector)


def listen_connector(bikesched: Bikesched) -> Connector:
    """The connector through which a started instance listens for notifications."""
    return bikesched._lifecycle.config.listen_connector(node_of(bikesched).database)
