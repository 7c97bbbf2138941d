"""`bikesched ui`."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Annotated

import typer

from bikesched import Bikesched, MissingExtra
from bikesched._cli.failures import Failure
from bikesched._cli.jobs import actor
from bikesched._cli.output import say
from bikesched._cli.stopping import stop_on_signals, unless_stopped
from bikesched._cli.target import Target

LOOPBACK = "127.0.0.1"


async def ui(
    target: Target,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8765,
    prefix: Annotated[str, typer.Option(metavar="PATH", help="What a proxy in front takes off each path.")] = "",
    payloads: Annotated[bool, typer.Option("--payloads", help="Show payloads and results.")] = False,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no changes.")] = False,
) -> None:
    """Serve the web UI, and print a link with a fresh token."""

    async def serve() -> None:
        async with target.client() as bikesched, serving(bikesched, listener, payloads, not read_only, prefix):
            await asyncio.Event().wait()

    with listen(host, port) as listener:
        await unless_stopped(stop_on_signals(), serve())


def listen(host: str, port: int) -> socket.socket:
    if not all(map(find_spec, ("jinja2", "starlette", "uvicorn"))):
        raise MissingExtra("The web UI", "web")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second for a host that cannot be encoded
        raise Failure(f"cannot listen on {host} port {port}: {error}") from None


@asynccontextmanager
async def serving(
    bikesched: Bikesched, listener: socket.socket, payloads: bool, operate: bool, prefix: str = ""
) -> AsyncIterator[None]:
    import uvicorn

    from bikesched.web import TokenAuth, admin_app

    auth = TokenAuth(user=actor(), operate=operate)
    root = f"/{prefix.strip('/')}".rstrip("/")
    app = admin_app(bikesched, auth=auth, show_payloads=payloads)
    # At the level "warning" there is no access log, which would hold the token.
    config = uvicorn.Config(app, root_path=root, lifespan="off", log_level="warning", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    _announce(listener, root, auth.token)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task


def _announce(listener: socket.socket, root: str, token: str) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    shown = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    if not address.is_loopback:
        say("This is plain HTTP, open to the network. Put a proxy with TLS in front of it.", "yellow", stderr=True)
    link = (
        f"{root}/?token={token} on your proxy for {shown}:{port}" if root else f"http://{shown}:{port}/?token={token}"
    )
    say(f"Open {link}", "bold")
    say("Ctrl-C stops it.")
