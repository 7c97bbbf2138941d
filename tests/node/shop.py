"""An order that takes a step, waits for a webhook and takes another, in a FastAPI app for uvicorn to serve."""

import asyncio
import os
from datetime import timedelta

from fastapi import FastAPI
from pydantic import BaseModel

from bikesched import Bikesched, Job, TypedEvent, current_step
from tests.node.worker import handlers


class Order(BaseModel):
    id: int


class Intent(BaseModel):
    id: str


class Payment(BaseModel):
    event_id: str
    intent_id: str
    cents: int


class Receipt(BaseModel):
    order: int
    cents: int


bikesched = Bikesched(node_timeout=2, shutdown_timeout=0.1)
bikesched.include(handlers)
app = FastAPI(lifespan=bikesched.lifespan)
PAID = TypedEvent("payment-updated", Payment)


async def create_intent(order: Order) -> Intent:
    print("creating the intent")
    return Intent(id=f"pi_{order.id}")


async def cancel_intent(intent: Intent) -> None:
    print("cancelling the intent")


async def mark_paid(order: Order, payment: Payment) -> Receipt:
    print(f"marking it paid under key {current_step().key}")
    if os.environ.get("SHOP_HANGS"):
        await asyncio.Event().wait()
    return Receipt(order=order.id, cents=payment.cents)


@bikesched.handler("order")
async def order(job: Job[Order]) -> Receipt:
    intent = await job.step("create-intent", create_intent, job.payload, compensate=cancel_intent)
    payment = await job.wait_for_event("await-payment", PAID, intent.id, timeout=timedelta(days=1))
    return await job.step("mark-paid", mark_paid, job.payload, payment)


@app.post("/orders")
async def create(body: Order) -> str:
    return str((await bikesched.schedule(order, body, idempotency_key=body.id)).id)


@app.post("/webhook")
async def webhook(body: Payment) -> None:
    await bikesched.publish(PAID, body.intent_id, body, idempotency_key=body.event_id)
