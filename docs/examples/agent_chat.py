"""A chat with an agent, on FastAPI and pydantic-ai. An answer survives a lost connection and a killed worker.

Run it as a script, and open http://127.0.0.1:8000. It needs the `fastapi`, `pydantic-ai` and `web` extras, and uses the
database in BIKESCHED_DSN, or else an embedded one in the temp folder. The model is scripted, unless CHAT_MODEL names
one of pydantic-ai's. Whoever knows a chat's address can use it, so a real application would check who is asking.
"""

import asyncio
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import uvicorn
from fastapi import Body, FastAPI, Header, HTTPException, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    RunContext,
    ToolReturnPart,
    UserPromptPart,
    capture_run_messages,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

from bikesched import (
    Bikesched,
    CursorExpired,
    Embedded,
    InvalidArgument,
    Job,
    JobHandle,
    Mailbox,
    Retracted,
    Stream,
    TypedEvent,
    current_step,
)
from bikesched.contrib.pydantic_ai import BikeschedDurability, resolve_external_event

database = os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples")
bikesched = Bikesched(database, node_timeout=5)  # so that a killed worker's answers go on soon

REMEMBERED_QUESTIONS = 20
WORD_PAUSE = 0.1


class Question(BaseModel):
    id: UUID  # made by the page, and the same each time that it sends the question
    text: str = Field(min_length=1, max_length=2000)


class Chat(BaseModel):
    id: UUID
    history: list[ModelMessage] = []


class Notice(BaseModel):
    """What the transcript holds besides the model's text."""

    kind: Literal["question", "approval", "answered", "stopped", "failed"]
    id: UUID
    text: str = ""


@dataclass
class Approval:
    id: UUID
    token: str  # it stays on the server
    calls: list[str]


QUESTIONS = Mailbox("chat-questions", Question)
STOP = TypedEvent("chat-stop", None)
TRANSCRIPT = Stream("transcript", str | Notice)
APPROVAL = Stream("approval", Approval, keep=1)


async def scripted_model(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        text = last.content if last.outcome == "success" else "Then I will leave it."
    elif "refund" in last.content.lower():
        yield {0: DeltaToolCall("refund", json.dumps({"order": "4711", "euros": 25}))}
        return
    elif "story" in last.content.lower():
        text = " ".join(f"At milestone {number} we oiled the chain." for number in range(1, 31))
    else:
        asked = sum(isinstance(part, UserPromptPart) for message in messages for part in message.parts)
        text = f"Question {asked} was: {last.content}"
    for word in text.split(" "):
        await asyncio.sleep(WORD_PAUSE)
        yield f"{word} "


async def ask_for_approval(ctx: RunContext, requests: DeferredToolRequests, token: str) -> None:
    """This is a step. Since it returns no answer, the job is then released until the token is resolved."""
    step, calls = current_step(), requests.approvals
    approval = Approval(UUID(step.key), token, [call.tool_call_id for call in calls])
    step.emit(APPROVAL, approval)
    text = ", ".join(f"{call.tool_name} {call.args_as_json_str()}" for call in calls)
    step.emit(TRANSCRIPT, Notice(kind="approval", id=approval.id, text=text))


agent = Agent(
    os.environ.get("CHAT_MODEL") or FunctionModel(stream_function=scripted_model),
    name="shop",
    instructions="You help the customers of a bicycle shop.",
    capabilities=[HandleDeferredToolCalls(ask_for_approval), BikeschedDurability(tokens=TRANSCRIPT)],
)

refunds: dict[str, int] = {}  # stands in for a payment provider that takes idempotency keys


@agent.tool_plain(requires_approval=True)
async def refund(order: str, euros: int) -> str:
    """Pay money back to the customer."""
    refunds.setdefault(current_step().key, euros)
    return f"I have refunded {euros} euros for order {order}."


@bikesched.handler("chat")
async def chat(job: Job[Chat]) -> None:
    question = await job.receive("question", QUESTIONS, job.payload.id)
    await job.emit("began", TRANSCRIPT, Notice(kind="question", id=question.id, text=question.text))

    with capture_run_messages() as history:  # also of a run that stops or fails, whose tools may have run
        run = asyncio.create_task(agent.run(question.text, message_history=job.payload.history))
    stop = asyncio.create_task(job.wait_for_event("stop", STOP, f"{job.payload.id}/{question.id}"))
    try:
        await asyncio.wait([run, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        run.cancel()
        stop.cancel()
        await asyncio.wait([run, stop])

    ending = "stopped" if run.cancelled() else "failed" if run.exception() else "answered"
    if ending == "failed":
        logging.error("chat %s has no answer", job.payload.id, exc_info=run.exception())
    await job.emit("ended", TRANSCRIPT, Notice(kind=ending, id=question.id))
    # A restart after each question keeps replays short, however long the chat gets.
    await job.restart(Chat(id=job.payload.id, history=recent(history or job.payload.history)))


def recent(history: list[ModelMessage]) -> list[ModelMessage]:
    starts = [index for index, each in enumerate(history) if any(isinstance(p, UserPromptPart) for p in each.parts)]
    return history[starts[-REMEMBERED_QUESTIONS] :] if len(starts) > REMEMBERED_QUESTIONS else history


app = FastAPI(lifespan=bikesched.lifespan)


async def find(chat_id: UUID) -> JobHandle[object] | None:
    jobs = (await bikesched.admin.jobs(name=chat, reference=chat_id, limit=1)).items
    return bikesched.job(jobs[0].id) if jobs and not jobs[0].state.ended else None


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.post("/chats/{chat_id}/questions", status_code=202)
async def ask(chat_id: UUID, question: Question) -> None:
    start = chat.with_options(Chat(id=chat_id), reference=chat_id)
    await bikesched.send(QUESTIONS, chat_id, question, start=start, idempotency_key=question.id)


@app.post("/chats/{chat_id}/questions/{question_id}/stop", status_code=202)
async def stop_answering(chat_id: UUID, question_id: UUID) -> None:
    await bikesched.publish(STOP, f"{chat_id}/{question_id}", idempotency_key="stop")


@app.post("/chats/{chat_id}/approvals/{approval_id}", status_code=202)
async def decide(chat_id: UUID, approval_id: UUID, approved: Annotated[bool, Body(embed=True)]) -> None:
    handle = await find(chat_id)
    approval = handle and await handle.latest(APPROVAL)
    if approval is None or approval.id != approval_id:
        raise HTTPException(409, "this is not what the agent last asked")
    results = DeferredToolResults(approvals=dict.fromkeys(approval.calls, approved))
    await resolve_external_event(bikesched, approval.token, results)


@app.get("/chats/{chat_id}/transcript")
async def transcript(chat_id: UUID, last_event_id: Annotated[str | None, Header()] = None) -> Response:
    if (handle := await find(chat_id)) is None:
        return Response(status_code=204)  # which tells the browser not to reconnect
    try:
        entries = handle.stream(TRANSCRIPT, after=last_event_id)
    except InvalidArgument as error:
        raise HTTPException(400, str(error)) from None

    async def events() -> AsyncIterator[str]:
        yield "retry: 500\n\n"
        try:
            async for event in framed():
                yield event
        except CursorExpired:  # the empty id makes the browser reconnect with no cursor
            yield 'id:\ndata: {"kind": "expired"}\n\n'

    async def framed() -> AsyncIterator[str]:
        async for entry in entries:
            if isinstance(entry, Retracted):
                data = {"kind": "retracted", **asdict(entry)}
            elif isinstance(entry.value, str):
                data = {"kind": "text", "step": entry.step, "text": entry.value}
            else:
                data = {"step": entry.step, **entry.value.model_dump(mode="json")}
            yield f"id: {entry.cursor}\ndata: {json.dumps(data)}\n\n"  # JSON keeps a user's newlines out of the framing

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", 8000)), timeout_graceful_shutdown=1)  # open streams never end
