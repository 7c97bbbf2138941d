"""`bikesched schedule` and `bikesched publish`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

import typer

from bikesched import Bikesched, InvalidArgument, JobHandle, SerializationError, TypedJob
from bikesched._app.admin.filters import trimmed
from bikesched._app.internal import node_of, transaction, without_envelope
from bikesched._base.arguments import key_of
from bikesched._base.wording import plural
from bikesched._cli.failures import Failure
from bikesched._cli.options import current_user, duration_option, time_option
from bikesched._cli.output import AsJson, console, print_json, print_result, say
from bikesched._cli.payloads import Producer, bad_line, parse, read_lines
from bikesched._cli.signals import interruptible
from bikesched._cli.target import Target
from bikesched._model.audit import Call
from bikesched._model.new_jobs import EVENT_TTL
from bikesched._store.audit import record_action

BATCH = 5000

Payload = Annotated[str | None, typer.Argument(metavar="PAYLOAD", help="JSON. Default: null.")]
Reference = Annotated[str | None, typer.Option(metavar="KEY", help="Your own id for what it is about.")]
IdempotencyKey = Annotated[str | None, typer.Option(metavar="KEY", help="Store nothing if this key is known.")]


@dataclass
class JobOptions:
    delay: Annotated[timedelta | None, duration_option("Start no sooner than this from now.")] = None
    at: Annotated[datetime | None, time_option("Start no sooner than this.")] = None
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the handler's.")] = None
    priority: Annotated[int | None, typer.Option(help="The highest starts first.")] = None
    attempts: Annotated[int | None, typer.Option(help="Default: the handler's.")] = None
    run_timeout: Annotated[timedelta | None, duration_option("The limit for one run.")] = None
    start_within: Annotated[timedelta | None, duration_option("Cancel it if it has not started by then.")] = None
    idempotency_key: IdempotencyKey = None
    reference: Reference = None
    group: Annotated[str | None, typer.Option(metavar="KEY", help="The group whose limits apply to it.")] = None
    unique_key: Annotated[str | None, typer.Option(metavar="KEY", help="Coalesce with a job of this key.")] = None
    debounce: Annotated[timedelta | None, duration_option("With --unique-key: a delay that each call restarts.")] = None
    debounce_limit: Annotated[timedelta | None, duration_option("The longest that --debounce may put it off.")] = None


@dataclass
class KeyFields:
    idempotency_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="With --file: each payload's field that is its idempotency key.")
    ] = None
    reference_field: Annotated[str | None, typer.Option(metavar="FIELD", help="The same for its reference.")] = None
    group_field: Annotated[str | None, typer.Option(metavar="FIELD", help="The same for its group.")] = None

    def keys_in(self, text: str) -> dict[str, Any]:
        fields = {
            "idempotency_key": self.idempotency_field,
            "reference": self.reference_field,
            "group": self.group_field,
        }
        if not any(fields.values()):
            return {}
        payload = parse(text)
        for field in filter(None, fields.values()):
            if not isinstance(payload, dict) or field not in payload:
                raise InvalidArgument(f"the payload has no field {field!r}")
        return {option: key_of(payload[field], f"the field {field!r}") for option, field in fields.items() if field}


async def schedule(
    name: Annotated[str, typer.Argument(metavar="JOB", help="The job's name.")],
    options: JobOptions,
    fields: KeyFields,
    target: Target,
    payload: Payload = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="JSON Lines, a payload for each job; - is standard input.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Print the job's result; exit with 1 if it has none.")] = False,
    timeout: Annotated[timedelta | None, duration_option("With --wait: stop waiting after this long.")] = None,
    as_json: AsJson = False,
) -> None:
    """Schedule a job, or one for each line of a file.

    A file is scheduled as a whole or not at all.
    """
    if file is not None and (payload is not None or wait or options.idempotency_key or options.unique_key):
        raise InvalidArgument("--file goes with none of PAYLOAD, --wait, --unique-key and --idempotency-key")
    if file is None and any(vars(fields).values()):
        raise InvalidArgument("--idempotency-field, --reference-field and --group-field need --file")
    if blank := [option for option, value in vars(options).items() if value is not None and trimmed(value) is None]:
        raise InvalidArgument(f"--{blank[0].replace('_', '-')} is blank. Give it a value, or leave it out")
    if timeout is not None and not wait:
        raise InvalidArgument("--timeout needs --wait")
    name = name.strip()
    given: dict[str, Any] = {option: trimmed(value) for option, value in vars(options).items()}
    producer = Producer(target, name)
    if file is not None:
        await _schedule_file(producer, name, file, fields, given, as_json)
        return
    value = producer.payload("null" if payload is None else payload)
    async with producer.bikesched as bikesched:
        job = await bikesched.admin.schedule(name, value, actor=current_user(), **given)
        if not job.created and not as_json:
            say("That key has a job already.", stderr=True)
        facts = {"id": job.id, "created": job.created}
        if not wait:
            print_result(as_json, facts, str(job.id))
            return
        result = await _result(bikesched.job(job.id, name), timeout)
        result = parse(without_envelope(result)) if target.app is None else result
        print_json(facts | {"result": result} if as_json else result)


async def publish(
    name: Annotated[str, typer.Argument(metavar="EVENT", help="The event's name.")],
    key: Annotated[str, typer.Argument(metavar="KEY", help="The key that jobs wait for.")],
    target: Target,
    payload: Payload = None,
    idempotency_key: IdempotencyKey = None,
    reference: Reference = None,
    ttl: Annotated[timedelta | None, duration_option("No job takes it after this long. Default: 90d.")] = None,
    as_json: AsJson = False,
) -> None:
    """Publish an event to the jobs that wait for it, now or later."""
    producer = Producer(target)
    value, ttl = producer.payload("null" if payload is None else payload), EVENT_TTL if ttl is None else ttl
    async with producer.bikesched as bikesched:
        event = await bikesched.admin.publish(
            name, key, value, actor=current_user(), idempotency_key=idempotency_key, reference=reference, ttl=ttl
        )
    if not event.created and not as_json:
        say("That idempotency key has an event already, so nothing was published.", stderr=True)
    print_result(as_json, event, str(event.id))


async def _result(handle: JobHandle[Any], timeout: timedelta | None) -> Any:
    try:
        return await handle.result(timeout)
    except TimeoutError:
        raise Failure(f"job {handle.id} has not ended in time; it has not been cancelled") from None


async def _schedule_file(
    producer: Producer, name: str, file: Path, fields: KeyFields, options: dict[str, Any], as_json: bool
) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    with interruptible():
        lines = read_lines(file)
    screen = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as progress:
        with interruptible():
            items = list(_checked(progress.track(lines, description="Checking"), producer, name, fields))
        handles, bar = [], progress.add_task("Scheduling", total=len(items))
        async with producer.bikesched as bikesched:
            async with transaction(bikesched) as connection:
                for start in range(0, len(items), BATCH):
                    batch = items[start : start + BATCH]
                    handles += await _store(bikesched, name, batch, connection=connection, **options)
                    progress.update(bar, completed=len(handles))
            if new_ids := [handle.id for handle in handles if handle.created]:
                call, detail = Call(uuid4(), current_user()), {"reference": options["reference"]}
                await record_action(node_of(bikesched).store, call, "schedule", "jobs", name, detail, *new_ids)
    created = len(new_ids)
    known = f" {plural(len(handles) - created, 'line')} had a job already." if created < len(handles) else ""
    facts = {"created": created, "existing": len(handles) - created, "ids": [handle.id for handle in handles]}
    print_result(as_json, facts, f"Scheduled {plural(created, 'job')}.{known}")


def _checked(
    lines: Iterable[tuple[int, str]], producer: Producer, name: str, fields: KeyFields
) -> Iterator[tuple[int, object]]:
    job: TypedJob[object, object] = TypedJob(name, object, object)
    for number, text in lines:
        try:
            payload, keys = producer.payload(text.rstrip()), fields.keys_in(text)
        except InvalidArgument as error:
            raise bad_line(number, error) from None
        yield number, job.with_options(payload, **keys) if keys else payload


async def _store(bikesched: Bikesched, name: str, items: list[tuple[int, Any]], **options: Any) -> list[JobHandle[Any]]:
    try:
        return await bikesched.schedule_many(name, [item for _, item in items], **options)
    except SerializationError:  # such as a payload that is too large
        for number, item in items:  # only to find the line: the transaction will be rolled back
            try:
                await bikesched.schedule_many(name, [item], **options)
            except SerializationError as error:
                raise bad_line(number, error) from None
        raise
