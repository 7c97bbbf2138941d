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
    """List the mailboxes with messages that are unread or in doubt, oldest first."""
    async with target.client() as bikesched:
        mailboxes = await bikesched.admin.mailboxes(limit=limit)
    if as_json:
        print_json(mailboxes)
        return
    rows = [(m.name, m.key, m.unread, m.in_doubt or None, m.oldest_sent_at, m.holder or "no job") for m in mailboxes]
    print_table(["Mailbox", "Key", "Unread", "In doubt", "Oldest", "Held by"], rows, "No message is unread.")


async def show(
    name: Name,
    key: Key,
    target: Target,
    payloads: Annotated[bool, typer.Option("--payloads", help="Show the messages themselves too.")] = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List a key's messages in doubt, and then its unread ones in the order in which they will be taken."""
    async with target.client() as bikesched:
        messages = await bikesched.admin.messages(name, key, limit=limit, values=payloads)
    if as_json:
        print_json(messages)
        return
    rows = [(m.id, m.sent_at, m.expires_at, m.starts, m.taken_by, m.payload) for m in messages]
    print_table(["Id", "Sent", "Expires", "Can start", "In doubt after job", "Message"], rows, "No message is unread.")


async def discard(
    name: Name,
    key: Key,
    target: Target,
    message: Annotated[str | None, typer.Option("--id", metavar="ID", help="The message to discard.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Discard all that `show` lists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Discard messages that are unread or in doubt, so that no job takes them."""
    if everything == (message is not None):
        raise InvalidArgument("give either --id or --all")
    async with target.client() as bikesched:
        count = await bikesched.admin.discard(name, key, id=message, all=everything, actor=current_user())
    print_result(as_json, {"discarded": count}, f"Discarded {plural(count, 'message')}.")


async def redeliver(
    name: Name,
    key: Key,
    target: Target,
    message: Annotated[str, typer.Option("--id", metavar="ID", help="The message to put back.")],
    as_json: AsJson = False,
) -> None:
    """Put a message that is in doubt back at the front. The job that took it can then no longer be retried."""
    async with target.client() as bikesched:
        if not await bikesched.admin.redeliver(name, key, id=message, actor=current_user()):
            raise InvalidArgument(f"{name!r} has no message {message} in doubt for the key {key!r}")
    print_result(as_json, {"redelivered": 1}, "The message is unread again.")


app = group("See, discard and redeliver messages.")
add_commands(app, list_, show, discard, redeliver)
