"""Serves the web UI with uvicorn, for `ui` and `demo --ui`."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec

from bikesched import Bikesched, MissingExtra
from bikesched._cli.failures import Failure
from bikesched._cli.options import current_user
from bikesched._cli.output import say

LOOPBACK = "127.0.0.1"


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

    auth = TokenAuth(user=current_user(), operate=operate)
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
