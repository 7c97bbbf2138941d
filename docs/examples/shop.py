"""A shop on FastAPI and SQLAlchemy. An order and its job commit together, and the buyer watches it being packed.

BIKESCHED_DSN=postgresql://localhost/shop uvicorn shop:app
curl localhost:8000/orders --json '{"id": "o-1", "items": ["bell", "pump"]}'
curl -N localhost:8000/orders/o-1/progress
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from uuid import UUID

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field
from sqlalchemy import func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from bikesched import Bikesched, Job

bikesched = Bikesched()
sessions = async_sessionmaker()


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[UUID]
    status: Mapped[str] = mapped_column(default="placed")
    packed: Mapped[int] = mapped_column(default=0)


class NewOrder(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,100}$")
    items: list[str] = Field(min_length=1, max_length=100)


async def pack(session: AsyncSession, order_id: str) -> None:
    await session.execute(update(Order).where(Order.id == order_id).values(packed=Order.packed + 1))


async def ship(session: AsyncSession, order_id: str) -> None:
    order = await session.get_one(Order, order_id)
    order.status = "shipped"


@bikesched.handler("fulfil")
async def fulfil(job: Job[NewOrder]) -> None:
    order = job.payload
    for number, item in enumerate(order.items, 1):
        # The update commits with the step's record, so no crash or retry can count an item twice.
        await job.transaction(f"pack-{number}", pack, order.id, using=sessions)
        await job.progress(number, len(order.items), f"packed {item}")
    await job.transaction("ship", ship, order.id, using=sessions)


@asynccontextmanager
async def database() -> AsyncIterator[None]:
    engine = create_async_engine("postgresql+asyncpg://", connect_args={"dsn": os.environ["BIKESCHED_DSN"]})
    sessions.configure(bind=engine)
    try:
        async with engine.begin() as connection:  # a real shop would leave this to Alembic
            await connection.execute(select(func.pg_advisory_xact_lock(1)))  # one worker at a time
            await connection.run_sync(Base.metadata.create_all)
        yield
    finally:
        await engine.dispose()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with database(), bikesched:  # in this order, so that the engine outlasts the handlers
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def place(body: NewOrder) -> dict[str, UUID]:
    # The outbox pattern, with the job table as the outbox: there is never an order without its job, or the reverse.
    async with sessions.begin() as session:
        handle = await bikesched.schedule(fulfil, body, reference=body.id, connection=session)
        new_order = insert(Order).values(id=body.id, job_id=handle.id).on_conflict_do_nothing()
        if await session.scalar(new_order.returning(Order.id)) is None:
            raise HTTPException(409, "this order exists")  # which rolls the job back too
    return {"job": handle.id}


async def find(order_id: str) -> Order:
    async with sessions() as session:
        if (order := await session.get(Order, order_id)) is None:
            raise HTTPException(404, "no such order")
        return order


@app.get("/orders/{order_id}")
async def show(order_id: str) -> dict[str, str | int]:
    order = await find(order_id)
    return {"status": order.status, "packed": order.packed}


@app.get("/orders/{order_id}/progress")
async def progress(order_id: str) -> StreamingResponse:
    handle = bikesched.job((await find(order_id)).job_id)

    async def events() -> AsyncIterator[str]:
        async for info in handle.watch():
            yield f"data: {json.dumps({'state': info.state, 'progress': info.progress and asdict(info.progress)})}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/health")
async def health() -> JSONResponse:
    report = await bikesched.health()
    return JSONResponse(asdict(report), 200 if report.ok else 503)
