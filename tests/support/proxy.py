"""A network between a test and its database that can be cut, frozen or slowed."""

import asyncio
import threading
from contextlib import suppress

import pytest

from tests.support.databases import dsn_with, keywords_of


class _Link:
    """One client's connection and the one to the server that belongs to it."""

    def __init__(self, client):
        self.writers = [client]
        self.flowing = asyncio.Event()
        self.loses_answer = False

    def close(self):
        for writer in self.writers:
            writer.transport.abort()
        self.flowing.set()


class Proxy:
    """A TCP proxy on loopback; connect to `.dsn`. It has its own thread, so it works while a test blocks its loop.

    `latency` is the seconds added to each round trip, and `answers_dropped` counts what `drop_next_answer` lost.
    """

    def __init__(self, upstream):
        self.latency = 0
        self.answers_dropped = 0
        self._upstream = keywords_of(upstream)
        self._links = set()
        self._refusing = self._frozen = False
        self._marker = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.dsn = dsn_with(upstream, host="127.0.0.1", port=self.port, sslmode="disable")

    def cut(self):
        """Close every connection, and close new ones at once. The port stays ours, so nobody else can take it."""
        self._refusing = True
        self._each_link(_Link.close)

    def freeze(self, *, existing_only=False):
        """Forward nothing, not even a close. With `existing_only`, new connections work."""
        self._frozen = not existing_only
        self._each_link(lambda link: link.flowing.clear())

    def restore(self):
        """Accept connections again, and deliver what frozen ones held back."""
        self._refusing = self._frozen = False
        self._each_link(lambda link: link.flowing.set())

    def drop_next_answer(self, containing=b""):
        """Let the server finish the next request with these bytes, then close that connection without its answer.

        asyncpg sends a statement's text only to prepare it. To lose the answer to its execution, match an argument.
        """
        self._marker = containing

    def close(self):
        self.cut()
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _each_link(self, action):
        async def apply():
            for link in self._links:
                action(link)

        self._run(apply())

    async def _shut_down(self):
        self._server.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        link = _Link(to_client)
        self._links.add(link)
        if not self._frozen:
            link.flowing.set()
        with suppress(OSError):
            if not self._refusing:
                from_server, to_server = await self._open_upstream()
                link.writers.append(to_server)
                await asyncio.gather(
                    self._forward(link, from_client, to_server, self._note_request),
                    self._forward(link, from_server, to_client, self._lose_answer),
                )
        link.close()
        self._links.discard(link)

    def _open_upstream(self):
        host, port = self._upstream.get("host", "localhost"), self._upstream.get("port", 5432)
        if host.startswith("/"):
            return asyncio.open_unix_connection(f"{host}/.s.PGSQL.{port}")
        return asyncio.open_connection(host, port)

    async def _forward(self, link, reader, writer, inspect):
        with suppress(OSError):
            while data := await reader.read(2**18):
                if self.latency:
                    await asyncio.sleep(self.latency / 2)
                await link.flowing.wait()
                if writer.is_closing():
                    break
                writer.write(inspect(link, data))
                await writer.drain()
        await link.flowing.wait()
        writer.close()

    def _note_request(self, link, data):
        if self._marker is not None and self._marker in data:
            self._marker = None
            link.loses_answer = True
        return data

    def _lose_answer(self, link, data):
        if not link.loses_answer:
            return data
        # A notification is no answer, and the first part of a long answer comes before the commit.
        if data[-6:-1] == b"Z\0\0\0\5" or data[:1] in (b"1", b"E"):
            self.answers_dropped += 1
            link.close()
        return b""


@pytest.fixture
def proxy(dsn):
    """A `Proxy` in front of the test's database."""
    with Proxy(dsn) as proxy:
        yield proxy
