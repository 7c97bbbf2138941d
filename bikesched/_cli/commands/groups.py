"""`bikesched groups`."""

from datetime import timedelta
from typing import Annotated

import typer

from bikesched._cli.options import JobName, Limit
from bikesched._cli.output import AsJson, print_json, print_table
from bikesched._cli.target import Target


async def groups(
    target: Target,
    name: JobName = None,
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="Only in this queue.")] = None,
    limit: Limit = 10,
    as_json: AsJson = False,
) -> None:
    """List the groups that have the most due jobs."""
    async with target.client() as bikesched:
        largest = await bikesched.admin.groups(name=name, queue=queue, limit=limit)
    if as_json:
        print_json(largest)
        return
    rows = [
        (g.group, g.name, f"about {g.due:,}" if g.estimated else g.due, timedelta(seconds=g.oldest_due_age))
        for g in largest
    ]
    print_table(["Group", "Name", "Due", "Oldest due"], rows, "No job of a group is due.")
