"""`bikesched demo`. `shop` and `playground` are the applications, and `story` and `tour` drive them."""

import asyncio
import logging
import tempfile
from typing import Annotated

import typer

from bikesched import Embedded
from bikesched._cli.failures import ExitCode, Failure
from bikesched._cli.output import say
from bikesched._cli.stopping import stop_on_signals, unless_stopped


async def demo(
    ui: Annotated[bool, typer.Option("--ui", help="Keep a varied workload running, to explore in the UI.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --ui: its port. Default: any free one.")] = 0,
) -> None:
    """Watch orders survive a killed worker. Needs no database.

    It starts a PostgreSQL of its own in a temporary folder, and leaves nothing behind.
    """
    finished = await unless_stopped(stop_on_signals(), _on_a_new_server(ui, port))
    if not finished:
        say("Stopped. The workers and the database are gone.")
        raise typer.Exit(0 if ui else ExitCode.INTERRUPTED)


async def _on_a_new_server(ui: bool, port: int) -> bool:
    from bikesched._cli.demo.story import tell_story

    say("Starting PostgreSQL in a temporary folder...", "dim")
    with tempfile.TemporaryDirectory(prefix="bikesched-demo-") as folder:
        async with Embedded(folder).running() as dsn:
            await tell_story(dsn)
    return True
