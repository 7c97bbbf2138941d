"""`bikesched events`."""

from typing import Annotated

import typer

from bikesched._cli.options import After, Limit
from bikesched._cli.output import AsJson, print_page
from bikesched._cli.target import Target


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
    rows = [(e.id, e.name, e.key, e.reference, e.published_at, e.taken_at or "not yet", e.payload) for e in page.items]
    print_page(
        page, as_json, ["Id", "Event", "Key", "Reference", "Published", "Taken", "Payload"], rows, "No events match."
    )
