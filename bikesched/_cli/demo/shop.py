"""The application that the demo's workers run. Two tables stand for the shop's books and its payment provider."""

import asyncio
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import asyncpg

from bikesched import Bikesched, Job, TypedEvent, TypedJob, current_step
from bikesched._app.internal import Connection

NODE_TIMEOUT = 4
SLOTS = 3
PROVIDER_LOCK = 1  # while the demo holds this, the provider does not answer

# Nothing is unique here, so a step that took effect twice would show.
TABLES = "CREATE TABLE effects (id serial, order_id integer, step text, pid integer, key text)"


@dataclass
class Order:
    id: int
    item: str
    cents: int


@dataclass
class Payment:
    cents: int


@dataclass
class Receipt:
    order_id: int
    cents: int


ORDER = TypedJob("order", Order, Receipt)
PAID = TypedEvent("payment-updated", Payment)

bikesched = Bikesched(
    node_timeout=NODE_TIMEOUT,
    slots=SLOTS,
    shutdown_timeout=1,
    resources=lambda: asyncpg.create_pool(os.environ["BIKESCHED_DSN"], min_size=SLOTS, max_size=SLOTS),
)


@bikesched.handler(ORDER)
async def order(job: Job[Order]) -> Receipt:
    await job.transaction("reserve-stock", reserve_stock, job.payload)
    intent = await job.step("create-intent", create_intent, job.resources, job.payload)
    payment = await job.wait_for_event("await-payment", PAID, intent, timeout=timedelta(days=1))
    return await job.transaction("mark-paid", mark_paid, job.payload, payment)


async def reserve_stock(connection: Connection, order: Order) -> None:
    await _take_effect(connection, order)


async def create_intent(provider: Any, order: Order) -> str:
    await _take_effect(provider, order)
    await provider.execute("SELECT pg_advisory_xact_lock_shared($1)", PROVIDER_LOCK)
    return current_step().key  # a provider answers a repeated key with the same intent


async def mark_paid(connection: Connection, order: Order, payment: Payment) -> Receipt:
    await _take_effect(connection, order)
    return Receipt(order.id, payment.cents)


async def _take_effect(connection: Connection, order: Order) -> None:
    await asyncio.sleep(0.3)  # slow enough to watch
    step = current_step()
    await connection.execute(
        "INSERT INTO effects VALUES (DEFAULT, $1, $2, $3, $4)", order.id, step.name, os.getpid(), step.key
    )
