"""`bikesched ui`."""

import asyncio
from typing import Annotated

import typer

from bikesched._cli.signals import stop_on_signals, unless_stopped
from bikesched._cli.target import Target
from bikesched._cli.web_server import LOOPBACK, listen, serving


async def ui(
    target: Target,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8765,
    prefix: Annotated[str, typer.Option(metavar="PATH", help="The path prefix that a proxy strips.")] = "",
    payloads: Annotated[bool, typer.Option("--payloads", help="Show payloads and results.")] = False,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no changes.")] = False,
) -> None:
    """Serve the web UI, and print a link with a fresh token."""

    async def serve() -> None:
        async with target.client() as bikesched, serving(bikesched, listener, payloads, not read_only, prefix):
            await asyncio.Event().wait()

    with listen(host, port) as listener:
        await unless_stopped(stop_on_signals(), serve())
