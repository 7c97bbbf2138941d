"""restate-sdk. Its `dsn` is the folder of the server's sockets, and its queries go to that server."""

import asyncio
import socket
from typing import Any

import aiohttp
import asyncpg
import restate
import uvicorn

from benchmarks.systems.base import STEPS, Fields, Kind, System, fields, increment

STARTUP_TIMEOUT = 60  # seconds


class Adapter(System):
    tuning = (
        "on one restate-server 1.8 with one partition and its default fsync, called through Unix sockets; handlers "
        "on uvicorn's HTTP/2 with no slot limit; stored jobs reach their handler before the clock starts; a wait is "
        "an awakeable whose handler stays in memory; a conversation is a virtual object, and a message a call of it"
    )
    kinds = frozenset({Kind.STEPS, Kind.WAITING, Kind.CONVERSATION})
    has_bulk = False
    stored_sql = "SELECT count(*) AS n FROM sys_invocation_status"
    succeeded_sql = f"{stored_sql} WHERE status = 'completed' AND completion_result = 'success'"
    # A waiting job's journal has its input, and the start and end of the step that hands out its awakeable.
    # A conversation waits once the call that opened it has ended.
    waiting_sql = f"{stored_sql} WHERE journal_size >= 3 OR target_handler_name = 'open' AND status = 'completed'"

    async def install(self) -> None:
        """It keeps nothing in PostgreSQL."""

    async def connect(self) -> None:
        self._admin, self._ingress = (
            aiohttp.ClientSession(
                "http://localhost", connector=aiohttp.UnixConnector(f"{self.dsn}/{name}.sock", limit=0)
            )
            for name in ("admin", "ingress")
        )
        self.in_background(self._keep_sessions())
        self._working = asyncio.Event()
        self._awakeables: dict[int, str] = {}
        await self._until_ready()
        if self.kind is not Kind.CONVERSATION:  # Restate accepts jobs only for a service that it has reached
            await self._serve()

    async def work(self) -> None:
        if self.kind is Kind.CONVERSATION:
            await self._serve()
        self._working.set()

    async def schedule(self, number: int) -> None:
        path = f"/conversation/{number}/open" if self.kind is Kind.CONVERSATION else f"/job/{self.kind}"
        await self._post(self._ingress, f"{path}/send", fields(number))

    async def publish(self, number: int) -> None:
        await self._post(self._ingress, f"/restate/awakeables/{self._awakeables[number]}/resolve", fields(number))

    async def send(self, number: int, turn: int) -> None:
        await self._post(self._ingress, f"/conversation/{number}/message/send", fields(turn))

    async def count(self, database: "asyncpg.Connection[asyncpg.Record]", query: str) -> int:
        return int((await self._post(self._admin, "/query", {"query": query}))["rows"][0]["n"])

    async def _keep_sessions(self) -> None:
        """Keep them open until the process is killed, since aiohttp warns of those that are collected."""
        async with self._admin, self._ingress:
            await asyncio.Event().wait()

    async def _serve(self) -> None:
        """Serve as `restate.serve` does, but without a log line for each request."""
        listener = socket.create_server(("127.0.0.1", 0))
        app = restate.app([self._jobs(), self._conversations()])
        config = uvicorn.Config(app, http="zttp", http2=True, lifespan="off", log_level="error", access_log=False)
        self.in_background(uvicorn.Server(config).serve([listener]))
        await self._post(self._admin, "/deployments", {"uri": f"http://127.0.0.1:{listener.getsockname()[1]}"})

    def _jobs(self) -> restate.Service:
        service = restate.Service("job")

        @service.handler(name=Kind.STEPS.value)
        async def steps(context: restate.Context, payload: Fields) -> None:
            await self._working.wait()
            self.probe.begin()
            value = 0
            for name in STEPS:
                value = await context.run_typed(name, increment, value=value)
            self.probe.stepped(value)

        @service.handler(name=Kind.WAITING.value)
        async def waiting(context: restate.Context, payload: Fields) -> None:
            awakeable, arrival = context.awakeable(type_hint=dict)

            async def hand_out() -> None:
                self._awakeables[payload["number"]] = awakeable

            await context.run_typed("hand-out", hand_out)
            self.probe.resumed(payload["number"], (await arrival)["number"])

        return service

    def _conversations(self) -> restate.VirtualObject:
        conversation = restate.VirtualObject("conversation")

        @conversation.handler(name="open")
        async def open_conversation(context: restate.ObjectContext, payload: Fields) -> None:
            pass

        @conversation.handler()
        async def message(context: restate.ObjectContext, payload: Fields) -> None:
            self.probe.on_message(int(context.key()), payload["number"])

        return conversation

    async def _until_ready(self) -> None:
        async with asyncio.timeout(STARTUP_TIMEOUT):
            while True:
                try:
                    await self._post(self._admin, "/query", {"query": self.stored_sql})
                    return
                except aiohttp.ClientError:
                    await asyncio.sleep(0.05)

    async def _post(self, session: aiohttp.ClientSession, path: str, body: Fields) -> Any:
        async with session.post(path, json=body, headers={"Accept": "application/json"}) as response:
            if not response.ok:
                raise aiohttp.ClientError(f"{path} answered {response.status}: {await response.text()}")
            return await response.json(content_type=None)
