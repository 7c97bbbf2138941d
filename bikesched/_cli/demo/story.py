"""Place orders on two workers, kill one, pay, and check that nothing was lost or done twice."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext

import asyncpg
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from bikesched import Bikesched
from bikesched._app.internal import Connection
from bikesched._cli.demo import shop
from bikesched._cli.demo.board import Board
from bikesched._cli.demo.workers import EAST, WEST, running_workers
from bikesched._cli.failures import Failure
from bikesched._cli.output import console
from bikesched._cli.workers.processes import WorkerProcess

ITEMS = {"bell": 1250, "pump": 2990, "saddle": 6400, "lamp": 3450, "lock": 4900, "tyre": 3800, "chain": 2100}
VICTIM, SURVIVOR = EAST, WEST
WAIT_TIMEOUT = 60.0


async def tell_story(dsn: str) -> None:
    connection = await asyncpg.connect(dsn)
    try:
        await connection.execute(shop.TABLES)
        async with (
            Bikesched(dsn, work=False) as bikesched,
            running_workers(f"{shop.__name__}:bikesched", dsn) as workers,
        ):
            await Story(bikesched, connection, workers).tell()
    finally:
        connection.terminate()


class Story:
    def __init__(self, bikesched: Bikesched, provider: Connection, workers: dict[str, WorkerProcess]) -> None:
        self._bikesched = bikesched
        self._provider = provider
        self._workers = workers
        self._board = Board(provider, {worker.process.pid: name for name, worker in workers.items()})
        self._screen = console()
        self._live = Live(console=self._screen, auto_refresh=False, transient=True)
        self._began = time.monotonic()

    async def tell(self) -> None:
        with self._live if self._screen.is_terminal else nullcontext():
            await self._place_orders()
            interrupted = await self._kill_a_worker()
            await self._pay()
        self._screen.print("", self._board.table(), "", sep="\n")
        checks = await self._board.checks(interrupted)
        for claim, holds in checks.items():
            self._screen.print(Text.assemble(("ok     ", "green") if holds else ("FAILED ", "bold red"), claim))
        if not all(checks.values()):
            raise Failure("a check has failed")
        self._screen.print("\nNothing was lost. Next, try `bikesched demo --ui`.", style="bold")

    async def _place_orders(self) -> None:
        self._say(f"Placing {len(ITEMS)} orders. The payment provider is slow to answer.", "bold")
        await self._provider.execute("SELECT pg_advisory_lock($1)", shop.PROVIDER_LOCK)
        for number, (item, cents) in enumerate(ITEMS.items(), 4711):
            order = shop.Order(number, item, cents)
            self._board.orders.append((order, await self._bikesched.schedule(shop.ORDER, order, reference=number)))
            await self._pause(0.15)
        await self._until(lambda: len(self._board.runs("create-intent")) >= 2 * shop.SLOTS, "both workers to be busy")
        await self._pause(0.7)

    async def _kill_a_worker(self) -> list[int]:
        board, victim = self._board, self._workers[VICTIM]
        interrupted = [run.order_id for run in board.runs("create-intent") if run.worker == VICTIM]
        victim.kill()
        await victim.process.wait()
        board.killed = VICTIM
        orders = ", ".join(map(str, interrupted))
        self._say(f"kill -9 {victim.process.pid}: {VICTIM} dies in the middle of orders {orders}.", "bold red")
        self._say(f"After node_timeout, {shop.NODE_TIMEOUT} s here, {SURVIVOR} takes them over.", "bold")
        await self._provider.execute("SELECT pg_advisory_unlock($1)", shop.PROVIDER_LOCK)
        await self._until(lambda: all(job.state == "waiting" for job in board.jobs.values()), "the orders to recover")
        self._say("All orders wait for their payment. They hold no task, slot or memory.", "bold")
        await self._pause(0.7)
        return interrupted

    async def _pay(self) -> None:
        self._say("Publishing the payments. As webhooks do, each arrives twice.", "bold")
        for order, _ in self._board.orders:
            intent, payment = self._board.runs("create-intent", order.id)[-1].key, shop.Payment(order.cents)
            for _delivery in range(2):
                await self._bikesched.publish(shop.PAID, intent, payment, idempotency_key=f"paid-{order.id}")
            await self._pause(0.15)
        await self._until(lambda: all(job.state.ended for job in self._board.jobs.values()), "the orders to finish")

    async def _pause(self, seconds: float) -> None:
        """Slow the demo down enough to watch, while the board keeps updating."""
        end = time.monotonic() + seconds
        await self._until(lambda: time.monotonic() > end, "a moment")

    async def _until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while True:
            for run in await self._board.refresh():
                again = " again, under the same key" if self._board.runs(run.step, run.order_id)[0] is not run else ""
                self._say(f"  {run.worker} runs {run.step} for order {run.order_id}{again}", "" if again else "dim")
            if self._live.is_started:
                self._live.update(Padding(self._board.table(), (1, 0, 0, 0), expand=False), refresh=True)
            if condition():
                return
            if time.monotonic() > deadline:
                raise Failure(f"timed out waiting for {what}")
            await asyncio.sleep(0.05)

    def _say(self, message: str, style: str) -> None:
        self._screen.print(Text.assemble((f"{time.monotonic() - self._began:4.1f} s  ", "dim"), (message, style)))
