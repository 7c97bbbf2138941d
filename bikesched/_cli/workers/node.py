"""Runs one node in this process until a signal stops it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Annotated

import typer

from bikesched import Bikesched, Health, UsageError
from bikesched._app.internal import lifecycle_of, node_of, settings_of
from bikesched._cli.failures import ExitCode, Failure
from bikesched._cli.options import split_commas
from bikesched._cli.signals import exit_now, exit_within, stop_on_signals, unless_stopped
from bikesched._cli.target import Dsn, Schema, Target
from bikesched._cli.workers.logs import LogLevel, configure_logging
from bikesched._cli.workers.probes import health_server
from bikesched._cli.workers.processes import NODE_ENDED, Parent

logger = logging.getLogger("bikesched")

EXIT_GRACE = 30.0  # seconds past shutdown_timeout, after which the process exits even if a handler blocks its loop
CLEANUP_TIMEOUT = 3.0  # seconds for the process to end by itself after its node has stopped


@dataclass
class NodeOptions:
    queues: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Work on these queues. Default: the application's.")
    ] = None
    slots: Annotated[int | None, typer.Option(min=1, help="Handlers at once, in each process.")] = None
    threads: Annotated[int | None, typer.Option(min=1, help="Blocking functions at once, in each node.")] = None
    worker_processes: Annotated[
        int | None, typer.Option(min=1, help="Functions with process=True at once, for each node.")
    ] = None
    node_name: Annotated[str | None, typer.Option(metavar="NAME", help="For logs and the UI.")] = None
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False, help="What to log.")] = LogLevel.INFO
    dsn: Dsn = None
    schema: Schema = None


def run_node(
    application: str, options: NodeOptions, address: tuple[str, int] | None, parent: Parent | None = None
) -> None:
    target, queues = Target(options.dsn, options.schema, application), split_commas(options.queues)
    bikesched = target.bikesched(
        work=True,
        queues=queues,
        slots=options.slots,
        threads=options.threads,
        processes=options.worker_processes,
        node_name=options.node_name,
    )
    configure_logging(options.log_level)
    with asyncio.Runner(loop_factory=_fastest_loop()) as runner:
        runner.run(_serve(bikesched, address, parent))


async def _serve(bikesched: Bikesched, address: tuple[str, int] | None, parent: Parent | None) -> None:
    stop = stop_on_signals(exit_now, limit=settings_of(bikesched).shutdown_timeout + EXIT_GRACE)
    started = False

    async def health() -> Health:
        if stop.is_set():
            return Health(False, ("the node is stopping",))
        return await bikesched.health() if started else Health(False, ("the node is starting",))

    async with AsyncExitStack() as stack:
        if address is not None:
            await stack.enter_async_context(health_server(address, health))
        if parent is not None:
            lifecycle_of(bikesched).application.watchdog = parent.watched.promise_next_within
            await stack.enter_async_context(parent.answering(health, stop))
        stack.push_async_callback(bikesched.stop)
        await unless_stopped(stop, bikesched.start())
        if started := not stop.is_set():
            if parent is not None:
                parent.watched.started()
            _announce(bikesched)
            await unless_stopped(stop, _fail_if_node_ends(bikesched, NODE_ENDED if parent else ExitCode.FAILED))
            logger.info("stopping: running handlers have %g s to finish", settings_of(bikesched).shutdown_timeout)
    logger.info("stopped")
    exit_within(CLEANUP_TIMEOUT, 0)


async def _fail_if_node_ends(bikesched: Bikesched, code: int) -> None:
    """Exit if the node stops, so that the process manager notices and restarts the worker."""
    with suppress(UsageError):
        while node_of(bikesched):
            await asyncio.sleep(1)
    exit_within(CLEANUP_TIMEOUT, code)
    raise Failure("the node has stopped by itself", code)


def _announce(bikesched: Bikesched) -> None:
    settings, context = settings_of(bikesched), node_of(bikesched).context
    queues = "all queues" if settings.queues is None else f"queues {', '.join(sorted(settings.queues))}"
    names = ", ".join(sorted(context.handlers)) or "none; import the modules that declare them"
    logger.info(
        "node %r is ready, with %d slots for %s. Handlers: %s", context.node_name, settings.slots, queues, names
    )


def _fastest_loop() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop
    return uvloop.new_event_loop
