"""`bikesched worker`: one node in this process, or a supervisor with a node in each of its children."""

import asyncio
import json
import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from bikesched import Bikesched, InvalidArgument, LogFilter, UsageError
from bikesched._app.internal import node_of, settings_of
from bikesched._cli.failures import ExitCode, Failure
from bikesched._cli.output import printable
from bikesched._cli.probes import health_server
from bikesched._cli.processes import ORDERS, obey_parent
from bikesched._cli.stopping import exit_now, exit_within, stop_on_signals, unless_stopped
from bikesched._cli.supervisor import Supervisor
from bikesched._cli.target import Dsn, Schema, Target
from bikesched._cli.values import split

logger = logging.getLogger("bikesched")

GRACE = 30.0  # seconds past shutdown_timeout, after which a loop that a handler blocks is given up
CLEAN_UP = 3.0  # seconds for the process to end by itself after its node has stopped


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


@dataclass
class NodeOptions:
    queues: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Work on these queues. Default: the application's.")
    ] = None
    slots: Annotated[int | None, typer.Option(min=1, help="Handlers at once, in each process.")] = None
    node_name: Annotated[str | None, typer.Option(metavar="NAME", help="For logs and the UI.")] = None
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False, help="What to log.")] = LogLevel.INFO
    dsn: Dsn = None
    schema: Schema = None


def worker(
    application: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="Such as shop.jobs:bikesched.")],
    options: NodeOptions,
    processes: Annotated[int, typer.Option(min=1, max=1024, help="Run this many, and replace any that dies.")] = 1,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python file here changes.")] = False,
    health_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Answer HTTP probes on this port.")] = None,
    health_host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address for probes.")] = "127.0.0.1",
) -> None:
    """Run an application's handlers.

    SIGTERM or Ctrl-C lets running handlers finish and hands back the rest. A second Ctrl-C exits at once.
    """
    address = None if health_port is None else (health_host, health_port)
    if processes == 1 and not reload:
        run_node(application, options, address)
        return
    if os.name != "posix":
        raise InvalidArgument("--processes and --reload need Linux or macOS")
    configure_logging(options.log_level)
    asyncio.run(Supervisor(application, vars(options), processes, reload).run(address))


def run_node(application: str, options: NodeOptions, address: tuple[str, int] | None, child: bool = False) -> None:
    target, queues = Target(options.dsn, options.schema, application), split(options.queues)
    bikesched = target.bikesched(work=True, queues=queues, slots=options.slots, node_name=options.node_name)
    configure_logging(options.log_level)
    with asyncio.Runner(loop_factory=_fastest_loop()) as runner:
        runner.run(_serve(bikesched, address, child))


def run_child() -> None:
    orders = json.loads(os.environ.pop(ORDERS))
    run_node(orders.pop("application"), NodeOptions(**orders), None, child=True)


def configure_logging(level: LogLevel) -> None:
    """Logging that the application has set up stays as it is."""
    handler = logging.StreamHandler()
    handler.addFilter(LogFilter())
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s [%(process)d] %(name)s: %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        place = [str(part) for name in ("job_name", "job_id", "step") if (part := getattr(record, name, None))]
        return super().formatMessage(record) + (f" ({' '.join(place)})" if place else "")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), lines=True)


async def _serve(bikesched: Bikesched, address: tuple[str, int] | None, child: bool) -> None:
    stop = stop_on_signals(exit_now, limit=settings_of(bikesched).shutdown_timeout + GRACE)
    async with AsyncExitStack() as stack:
        if address is not None:
            await stack.enter_async_context(health_server(address, bikesched.health))
        if child:
            await stack.enter_async_context(obey_parent(bikesched.health, stop))
        stack.push_async_callback(bikesched.stop)
        await unless_stopped(stop, bikesched.start())
        if not stop.is_set():
            _announce(bikesched)
            await unless_stopped(stop, _fail_if_node_ends(bikesched))
            logger.info("stopping: running handlers have %g s to finish", settings_of(bikesched).shutdown_timeout)
    logger.info("stopped")
    exit_within(CLEAN_UP, 0)


async def _fail_if_node_ends(bikesched: Bikesched) -> None:
    """A process that works no more must not look alive to whatever would restart it."""
    with suppress(UsageError):
        while node_of(bikesched):
            await asyncio.sleep(1)
    exit_within(CLEAN_UP, ExitCode.FAILED)
    raise Failure("the node has stopped by itself")


def _announce(bikesched: Bikesched) -> None:
    settings, host = settings_of(bikesched), node_of(bikesched).context
    queues = "all queues" if settings.queues is None else f"queues {', '.join(sorted(settings.queues))}"
    names = ", ".join(sorted(host.handlers)) or "none; import the modules that declare them"
    logger.info("node %r is ready, with %d slots for %s. Handlers: %s", host.node_name, settings.slots, queues, names)


def _fastest_loop() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop
    return uvloop.new_event_loop
