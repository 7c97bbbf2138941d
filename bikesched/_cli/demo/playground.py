"""The application behind `demo --ui`: a bicycle shop in which a little of everything goes wrong."""

import asyncio
import random
from dataclasses import dataclass
from datetime import timedelta

from bikesched import Bikesched, Daily, FixedRate, Job, PermanentError, Rate, Retry, TypedEvent, Weekly, current_step

HISTORY = timedelta(hours=1)
SOON = Retry(attempts=3, delay=2, factor=2)

bikesched = Bikesched(node_timeout=8, slots=20, shutdown_timeout=1, history=HISTORY, retention=HISTORY)


@dataclass
class Order:
    id: int
    item: str
    cents: int
    customer: str


PAID = TypedEvent("payment-updated", str)


async def call_service(name: str, failure_rate: float = 0) -> str:
    await asyncio.sleep(random.uniform(0.1, 0.6))
    if current_step().attempt < SOON.attempts and random.random() < failure_rate:
        raise ConnectionError(f"{name} gave no answer within {random.randint(2, 9)} s")
    return f"{name}-{current_step().key[:8]}"


async def undo(booking: str) -> None:
    await call_service("undo")


async def refuse_to_undo(booking: str) -> None:
    raise PermanentError(f"{booking} is not refundable")


async def sold_out() -> str:
    raise PermanentError("no guide is free that day")


@bikesched.handler("send-mail", queue="mail", retry=SOON, rate=Rate(10, per=1))
async def send_mail(job: Job[str]) -> None:
    await asyncio.sleep(random.uniform(0.05, 0.3))
    if "@" not in job.payload:
        raise PermanentError(f"{job.payload!r} is not an address")
    if random.random() < 0.03:
        raise ConnectionError("the mail server is busy")


@bikesched.handler("order", retry=SOON)
async def order(job: Job[Order]) -> str:
    await job.step("reserve-stock", call_service, "warehouse", compensate=undo)
    await job.step("create-intent", call_service, "payments", 0.03, compensate=undo)
    status = await job.wait_for_event("await-payment", PAID, f"pi_{job.payload.id}", timeout=timedelta(days=1))
    if status != "succeeded":
        raise PermanentError("the card was declined")
    await job.drop_compensations("paid")
    label, _ = await asyncio.gather(
        job.step("print-label", call_service, "courier", 0.01), job.call("confirm", send_mail, job.payload.customer)
    )
    await job.sleep("pack", random.uniform(1, 3))
    return label


@bikesched.handler("book-tour", retry=SOON)
async def book_tour(job: Job[str]) -> str:
    await job.step("book-bikes", call_service, "bikes", compensate=undo)
    await job.step("book-hotel", call_service, "hotel", compensate=refuse_to_undo if job.payload == "alps" else undo)
    if job.payload in ("alps", "coast"):
        return await job.step("book-guide", sold_out)
    return await job.step("book-guide", call_service, "guide")


async def pay_back(order: int) -> str:
    await asyncio.sleep(random.uniform(0.2, 1.2))
    if order % 5 == 0:
        raise PermanentError(f"HTTP 402 for order {order}: the card is blocked")
    raise ConnectionError(f"HTTP 503 for order {order}: the provider is down")


@bikesched.handler("refund", queue="payments", retry=SOON)
async def refund(job: Job[int]) -> str:
    await job.step("restock", call_service, "warehouse", compensate=undo)
    return await job.step("pay-back", pay_back, job.payload)


@bikesched.handler("resize-photo", queue="media")
async def resize_photo(job: Job[int]) -> None:
    await asyncio.sleep(random.uniform(0.3, 1.5))


@bikesched.handler("import-catalogue", queue="media", group_concurrency=1)
async def import_catalogue(job: Job[int]) -> int:
    await job.step("download", call_service, "supplier")
    return len(await job.map("photos", resize_photo, range(job.payload), parallelism=4))


@bikesched.handler("count-stock", recurrence=FixedRate(30))
async def count_stock(job: Job[None]) -> None:
    for shelf in range(1, 21):
        await asyncio.sleep(1)
        await job.progress(shelf, 20, f"shelf {shelf}")


@bikesched.handler("sales-report", queue="reports", recurrence=Daily("03:00"))
async def sales_report(job: Job[None]) -> str:
    return await job.step("render", call_service, "reports")


@bikesched.handler("newsletter", queue="mail", recurrence=Weekly(["mon", "thu"], "09:30"))
async def newsletter(job: Job[None]) -> None:
    await job.map("send", send_mail, [f"reader{n}@example.com" for n in range(30)])
