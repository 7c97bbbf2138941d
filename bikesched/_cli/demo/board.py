"""What the shop's orders have done so far: read from the database, shown, and checked."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from bikesched import JobHandle, JobInfo
from bikesched._app.internal import Connection
from bikesched._cli.demo.shop import Order, Receipt
from bikesched._cli.output import status, table

STEPS = ("reserve-stock", "create-intent", "await-payment", "mark-paid")


class Effect(NamedTuple):
    """One run of a step's function, as the outside world saw it."""

    order_id: int
    step: str
    worker: str
    key: str


class Board:
    def __init__(self, connection: Connection, names: Mapping[int, str]) -> None:
        self.orders: list[tuple[Order, JobHandle[Receipt]]] = []
        self.jobs: dict[int, JobInfo] = {}
        self.effects: dict[int, Effect] = {}
        self.killed: str | None = None
        self._connection = connection
        self._names = names

    async def refresh(self) -> list[Effect]:
        """Returns the effects that are new."""
        infos = await asyncio.gather(*(handle.info() for _, handle in self.orders))
        self.jobs = {order.id: info for (order, _), info in zip(self.orders, infos, strict=True)}
        rows = await self._connection.fetch("SELECT * FROM effects WHERE id <> ALL ($1) ORDER BY id", [*self.effects])
        new = {number: Effect(order, step, self._names[pid], key) for number, order, step, pid, key in rows}
        self.effects |= new
        return list(new.values())

    def runs(self, step: str, order_id: int | None = None) -> list[Effect]:
        return [run for run in self.effects.values() if run.step == step and order_id in (None, run.order_id)]

    def table(self) -> Table:
        rows = [[str(n), *(self._cell(n, step) for step in STEPS), status(job.state)] for n, job in self.jobs.items()]
        return table(["Order", *STEPS, "Job"], rows, hide_empty=False)

    async def checks(self, interrupted: list[int]) -> dict[str, bool]:
        receipts = [await handle.result() for order, handle in self.orders if self.jobs[order.id].state == "succeeded"]
        recorded = [sorted((step.name, step.state) for step in job.steps) for job in self.jobs.values()]
        intents = {n: self.runs("create-intent", n) for n in self.jobs}
        return {
            f"all {len(self.orders)} orders succeeded, each with the right receipt": (
                receipts == [Receipt(order.id, order.cents) for order, _ in self.orders]
            ),
            "each step of each order was recorded once": all(
                steps == sorted((step, "succeeded") for step in STEPS) for steps in recorded
            ),
            "stock was reserved once and payment booked once for each order": all(
                len(self.runs(step, n)) == 1 for n in self.jobs for step in ("reserve-stock", "mark-paid")
            ),
            f"the {len(interrupted)} interrupted orders went on at the other worker": (
                bool(interrupted) and all(intents[n][-1].worker != self.killed for n in interrupted)
            ),
            "the provider saw one idempotency key for each order": all(
                len({run.key for run in runs}) == 1 for runs in intents.values()
            ),
        }

    def _cell(self, order_id: int, name: str) -> Text:
        state = next((step.state for step in self.jobs[order_id].steps if step.name == name), None)
        if name == "await-payment":
            return Text("") if state is None else Text("paid", "green") if state == "succeeded" else status("waiting")
        runs = self.runs(name, order_id)
        words = [Text(f"{run.worker} died", "red") for run in runs[:-1]]
        if runs and state == "succeeded":
            words.append(Text(runs[-1].worker, "green"))
        elif runs:
            worker = runs[-1].worker
            words.append(Text(f"{worker} died", "red") if worker == self.killed else Text(f"{worker}...", "cyan"))
        return Text(", ").join(words)
