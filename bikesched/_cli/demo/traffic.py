"""Customers for the playground."""

import asyncio
import itertools
import math
import random
import shlex
import socket
from datetime import timedelta

from bikesched import Bikesched
from bikesched._cli.demo import playground
from bikesched._cli.demo.story import ITEMS
from bikesched._cli.demo.workers import running_workers
from bikesched._cli.output import say
from bikesched._cli.web_server import serving

FIRST_ORDER = 4711  # its payment never comes
BRANCHES = ("harbour", "old-town", "station")


async def run_playground(dsn: str, listener: socket.socket) -> None:
    async with (
        Bikesched(dsn, work=False, history=playground.HISTORY) as bikesched,
        running_workers(f"{playground.__name__}:bikesched", dsn),
    ):
        await _create_problems(bikesched)
        say(
            f"Search for order {FIRST_ORDER}, see why it is stuck, and publish what it waits for. Or, in another shell:"
        )
        say(f"  export BIKESCHED_DSN={shlex.quote(dsn)}", "cyan")
        say(f"  bikesched publish {playground.PAID.name} pi_{FIRST_ORDER} '\"succeeded\"'", "cyan")
        say("Then see on the overview why refunds fail, and what a retry of them would do.")
        async with serving(bikesched, listener, payloads=True, operate=True):
            await _keep_busy(bikesched)


async def _create_problems(bikesched: Bikesched) -> None:
    """Create one example of each problem that an operator would look into."""
    await bikesched.schedule(playground.order, _order(FIRST_ORDER), reference=FIRST_ORDER)
    await bikesched.schedule_many(playground.book_tour, ["alps", "coast", "lakes"])
    await bikesched.schedule_many(playground.send_mail, ["example.com", "post at example.com"])
    await bikesched.schedule(playground.send_mail, "service@example.com", delay=timedelta(days=30))
    await bikesched.schedule("export-invoices", {"month": "last"})  # no node handles it
    for number in range(FIRST_ORDER - 12, FIRST_ORDER):
        await bikesched.schedule(playground.refund, number, reference=number, group=_branch(number))
    await bikesched.queue("reports").pause(timedelta(hours=2), actor="night-shift", reason="the warehouse is counting")
    await bikesched.schedule(playground.sales_report, None)


async def _keep_busy(bikesched: Bikesched) -> None:
    unpaid: list[int] = []
    for number in itertools.count(FIRST_ORDER + 1):
        await bikesched.schedule(playground.order, _order(number), reference=number, group=_branch(number))
        unpaid.append(number)
        if len(unpaid) > 12:
            paid = unpaid.pop(random.randrange(len(unpaid)))
            status = "succeeded" if random.random() < 0.98 else "declined"
            await bikesched.publish(playground.PAID, f"pi_{paid}", status, reference=paid)
        if number % 10 == 0:
            await bikesched.schedule(playground.book_tour, random.choice(["lakes", "forest", "river", "coast"]))
        if number % 40 == 0:
            await bikesched.schedule(playground.import_catalogue, random.randint(10, 40), group="supplier")
        await asyncio.sleep(random.expovariate(3 + 2 * math.sin(number / 25)))  # in waves


def _branch(number: int) -> str:
    return BRANCHES[number % len(BRANCHES)]


def _order(number: int) -> playground.Order:
    item, cents = random.choice(list(ITEMS.items()))
    return playground.Order(number, item, cents, f"customer{random.randint(1, 500)}@example.com")
