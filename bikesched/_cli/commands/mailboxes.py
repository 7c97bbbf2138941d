"""`bikesched send` and `bikesched mailboxes`."""

from datetime import timedelta
from typing import Annotated

import typer

from bikesched import InvalidArgument
from bikesched._app.internal import typed_job_of
from bikesched._base.wording import plural
from bikesched._cli.commands.schedule import IdempotencyKey
from bikesched._cli.options import Limit, current_user, duration_option
from bikesched._cli.output import AsJson, print_json, print_result, print_table, say
from bikesched._cli.payloads import Producer
from bikesched._cli.registration import add_commands, group
from bikesched._cli.target import Target

Name = Annotated[str, typer.Argument(metavar="MAILBOX", help="The mailbox's name.")]
Key = Annotated[str, typer.Argument(metavar="KEY", help="The key that a job receives.")]


async def send(
    name: Name,
    key: Key,
    target: Target,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="JSON.")] = "null",
    idempotency_key: IdempotencyKey = None,
    ttl: Annotated[timedelta | None, duration_option("No job takes it after this long.")] = None,
    start: Annotated[str | None, typer.Option(metavar="JOB", help="Start this job if none holds the mailbox.")] = None,
    start_payload: Annotated[str | None, typer.Option(metavar="JSON", help="With --start: its payload.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a message for one job to take, now or later."""
    if start is None and start_payload is not None:
        raise InvalidArgument("--start-payload needs --start")
    producer = Producer(target)
    value, job = producer.payload(message), None
    if start is not None:
        start = start.strip()
        job = typed_job_of(producer.bikesched, start).with_options(producer.payload(start_payload or "null", start))
    async with producer.bikesched as bikesched:
        sent = await bikesched.admin.send(
            name, key, value, actor=current_user(), idempotency_key=idempotency_key, ttl=ttl, start=job
        )
    if not sent.created and not as_json:
        say("That idempotency key has a message already, so nothing was sent.", stderr=True)
    print_result(as_json, sent, str(sent.id))


async def list_(target: Target, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the mailboxes that have unread messages, oldest message first."""
    async with target.client() as bikesched:
        mailboxes = await bikesched.admin.mailboxes(limit=limit)
    if as_json:
        print_json(mailboxes)
        return
    rows = [(m.name, m.key, m.unread, m.oldest_sent_at, m.holder or "no job") for m in mailboxes]
    print_table(["Mailbox", "Key", "Unread", "Oldest", "Held by"], rows, "No message is unread.")


async def show(
    name: Name,
    key: Key,
    target: Target,
    payloads: Annotated[bool, typer.Option("--payloads", help="Show the messages themselves too.")] = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List the unread messages of a mailbox and key, in the order in which they will be taken."""
    async with target.client() as bikesched:
        messages = await bikesched.admin.messages(name, key, limit=limit, values=payloads)
    if as_json:
        print_json(messages)
        return
    rows = [(m.id, m.sent_at, m.expires_at, m.starts, m.payload) for m in messages]
    print_table(["Id", "Sent", "Expires", "Can start", "Message"], rows, "No message is unread.")


async def discard(
    name: Name,
    key: Key,
    target: Target,
    message: Annotated[str | None, typer.Option("--id", metavar="ID", help="The message to discard.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Discard all of the key's unread messages.")] = False,
    as_json: AsJson = False,
) -> None:
    """Discard unread messages, so that no job takes them."""
    if everything == (message is not None):
        raise InvalidArgument("give either --id or --all")
    async with target.client() as bikesched:
        count = await bikesched.admin.discard(name, key, id=message, all=everything, actor=current_user())
    print_result(as_json, {"discarded": count}, f"Discarded {plural(count, 'message')}.")


app = group("See and discard unread messages.")
add_commands(app, list_, show, discard)
