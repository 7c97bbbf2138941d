"""`bikesched nodes` and `bikesched events`."""

from typing import Annotated

import typer

from bikesched._cli.jobs import After, Limit
from bikesched._cli.output import AsJson, print_json, print_page, print_table, status
from bikesched._cli.target import Target


async def nodes(target: Target, as_json: AsJson = False) -> None:
    """List the working nodes."""
    async with target.client() as bikesched:
        found = await bikesched.admin.nodes()
    if as_json:
        print_json(found)
        return
    rows = [
        (n.name, str(n.pid), status("alive" if n.alive else "dead"), n.running, n.slots, n.queues or "all", n.seen_at)
        for n in found
    ]
    print_table(["Node", "Pid", "State", "Running", "Slots", "Queues", "Last seen"], rows, "No node is working.")


async def events(
    target: Target,
    name: Annotated[str | None, typer.Option(metavar="EVENT", help="Of this name.")] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="With this key.")] = None,
    reference: Annotated[str | None, typer.Option(metavar="KEY", help="With this reference.")] = None,
    payloads: Annotated[bool, typer.Option("--payloads", help="Show their payloads too.")] = False,
    limit: Limit = 50,
    after: After = None,
    as_json: AsJson = False,
) -> None:
    """List published events, newest first."""
    async with target.client() as bikesched:
        page = await bikesched.admin.events(
            name=name, key=key, reference=reference, limit=limit, after=after, values=payloads
        )
    rows = [(e.name, e.key, e.reference, e.published_at, e.taken_at or "not yet", e.payload) for e in page.items]
    print_page(page, as_json, ["Event", "Key", "Reference", "Published", "Taken", "Payload"], rows, "No events match.")
