"""Waiting for events, and publishing them from a job."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Mapping
from typing import Any, NoReturn
from uuid import UUID

from bikesched._base.arguments import aware, key_of, name_of, wrong_type
from bikesched._base.errors import ErrorInfo, InvalidArgument, SerializationError, UsageError
from bikesched._model.info import StepKind
from bikesched._model.mailboxes import Mailbox
from bikesched._model.new_jobs import NewEvent
from bikesched._model.typed import TypedEvent, event_of
from bikesched._run.arguments import checked
from bikesched._run.protocols import WaitContext
from bikesched._run.step import RESERVED, UNWINDING, Step
from bikesched._run.waits.messages import Receive, Source
from bikesched._run.waits.record import optional_deadline, record_once, wait

Choice = tuple[TypedEvent[Any] | Mailbox[Any], str]
Choices = Mapping[str, Choice]


async def take_event(
    run: WaitContext, name: str, kind: StepKind, choices: Choices, timeout: object, since: object
) -> tuple[str, Any]:
    with checked(name):
        limits = {"since": None if since is None else aware(since, "since"), **optional_deadline(timeout)}
    sources: list[Source] = [
        (label, source.name, key, True) if isinstance(source, Mailbox) else (label, source.name, key)
        for label, (source, key) in choices.items()
    ]
    step, misfits = await _wait_for_first(run, name, kind, sources, limits), 0
    while True:
        # An event that does not fit its type fails the job. After a manual retry it is loaded again, since the type
        # may have been mended. If it still does not fit, a further wait takes the next event.
        misfits += 1
        next_wait = f"{UNWINDING if run.unwinding else RESERVED}next-{misfits}:{name}"
        state = further.state if (further := run.journal.steps.get(next_wait)) else "new"
        if state in ("new", "failed", "due"):
            try:
                return _taken(run, name, step, choices)
            except SerializationError as error:
                if state != "due":
                    await _fail_until_retried(run, next_wait, kind, error)
        step = await _wait_for_first(run, next_wait, kind, sources, limits)


def _wait_for_first(
    run: WaitContext, name: str, kind: StepKind, sources: list[Source], limits: dict[str, Any]
) -> Awaitable[Step]:
    kept = _kept_event(run, name, sources)
    if any(len(source) == 4 for source in sources):
        return Receive(run, name, kind, sources, **limits).wait(kept)
    return wait(run, name, kind, settled=kept, events=sources, **limits)


def _kept_event(run: WaitContext, name: str, events: list[Source]) -> str | None:
    """The payload that a wait took before a retry by hand reopened it, if it still waits for that event's key."""
    step = run.journal.steps.get(name)
    if step is None or step.state != "due" or step.result is None:
        return None
    taken, payload = json.loads(step.result)
    return str(payload) if tuple(taken) in events else None


def _taken(run: WaitContext, name: str, step: Step, choices: Choices) -> tuple[str, Any]:
    if step.label is None or step.label not in choices:
        run.journal.misuse(UsageError(f"step {name!r} took the event {step.label!r}, which it no longer waits for"))
    source, key = choices[step.label]
    if isinstance(source, Mailbox):
        annotation, what = source.message_type, f"the message of mailbox {source.name!r} and key {key!r:.100}"
    else:
        annotation, what = source.payload_type, f"the event {source.name!r}"
    codec = run.node.builder.codecs.of(annotation)
    payload = codec.load(text := step.result or "", f"{what} in step {name!r}")
    return step.label, run.journal.with_fixed_defaults(payload, codec, text, name)


async def _fail_until_retried(run: WaitContext, name: str, kind: StepKind, error: SerializationError) -> NoReturn:
    # In the past, the event did fit when it was taken, and no retry may replace it by another.
    if not run.journal.past and (step := await run.journal.reach(name, kind)).state == "new":
        await run.journal.write(step, run.journal.next_revision(step, "failed", detail={"error": ErrorInfo.of(error)}))
    run.journal.misuse(error)


async def publish_once(run: WaitContext, name: str, event: object, key: object, payload: object) -> UUID:
    def prepare() -> tuple[str, NewEvent]:
        with checked(name):
            new = run.node.builder.event(event, key, payload, reference=run.claim["reference"])
        return new.id, new

    return UUID(await record_once(run, name, "publish", prepare))


def event_choices(events: object) -> Choices:
    if not isinstance(events, Mapping):
        raise wrong_type("events", "a dict of {label: (event, key)}", events)
    if not events:
        raise InvalidArgument("events must not be empty")
    return {name_of(label, "a label"): _choice(pair, f"events[{label!r}]") for label, pair in events.items()}


def _choice(pair: object, argument: str) -> Choice:
    if isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Mailbox):
        return pair[0], key_of(pair[1], f"the key in {argument}")
    return event_and_key(pair, argument)


def event_and_key(pair: object, argument: str) -> tuple[TypedEvent[Any], str]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise wrong_type(argument, "a pair (event, key)", pair)
    return event_of(pair[0]), key_of(pair[1], f"the key in {argument}")
