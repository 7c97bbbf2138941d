"""`bikesched demo`."""

import tempfile
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from bikesched import Embedded
from bikesched._cli.failures import ExitCode
from bikesched._cli.output import say
from bikesched._cli.signals import stop_on_signals, unless_stopped
from bikesched._cli.web_server import LOOPBACK, listen


async def demo(
    ui: Annotated[bool, typer.Option("--ui", help="Keep a varied workload running, to explore in the UI.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --ui: its port; 0 is any free one.")] = 0,
) -> None:
    """Watch orders survive a killed worker. Needs no database.

    It starts a PostgreSQL of its own in a temporary folder, and leaves nothing behind.
    """
    from bikesched._cli.demo import story, traffic  # imported late, so that other commands start faster

    stop = stop_on_signals()
    if ui:
        with listen(LOOPBACK, port) as listener:
            await unless_stopped(stop, _on_a_new_server(lambda dsn: traffic.run_playground(dsn, listener)))
    else:
        await unless_stopped(stop, _on_a_new_server(story.tell_story))
    if stop.is_set():
        say("Stopped. The workers and the database are gone.")
        raise typer.Exit(0 if ui else ExitCode.INTERRUPTED)


async def _on_a_new_server(show: Callable[[str], Awaitable[None]]) -> None:
    say("Starting PostgreSQL in a temporary folder...", "dim")
    with tempfile.TemporaryDirectory(prefix="bikesched-demo-") as folder:
        async with Embedded(folder).running() as dsn:
            await show(dsn)
