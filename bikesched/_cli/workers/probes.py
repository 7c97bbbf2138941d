"""The HTTP answer to a liveness or readiness probe: 200 or 503, on any path."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict

from bikesched import Health
from bikesched._cli.failures import Failure

logger = logging.getLogger("bikesched")

HealthCheck = Callable[[], Awaitable[Health]]

REQUEST_TIMEOUT = 10.0


@asynccontextmanager
async def health_server(address: tuple[str, int], check: HealthCheck) -> AsyncIterator[None]:
    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_TIMEOUT)
            writer.write(_response(await check(), with_body=not request.startswith(b"HEAD ")))
            await writer.drain()

    try:
        server = await asyncio.start_server(respond, *address)
    except (OSError, UnicodeError) as error:
        raise Failure(f"cannot answer probes on {address[0]} port {address[1]}: {error}") from None
    logger.info("answering probes on http://%s:%d/", *server.sockets[0].getsockname()[:2])
    with closing(server):
        yield


def _response(health: Health, with_body: bool) -> bytes:
    body = json.dumps(asdict(health))
    status = "200 OK" if health.ok else "503 Service Unavailable"
    head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"{head}\r\n\r\n{body if with_body else ''}".encode()
