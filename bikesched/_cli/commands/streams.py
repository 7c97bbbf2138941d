"""`bikesched jobs stream`: listing a job's streams, and following one."""

import json
from typing import Annotated

import typer

from bikesched import Item, Retracted
from bikesched._cli.options import After
from bikesched._cli.output import AsJson, plain, print_json, print_table, printable, say
from bikesched._cli.target import Target


async def stream(
    job_id: Annotated[str, typer.Argument(metavar="ID")],
    target: Target,
    name: Annotated[str | None, typer.Argument(metavar="STREAM", help="Leave it out to list the streams.")] = None,
    after: After = None,
    as_json: AsJson = False,
) -> None:
    """Print a stream's items as they come, until the job has ended."""
    async with target.client() as bikesched:
        streams = await bikesched.admin.streams(job_id)
        if name is None and as_json:
            print_json(streams)
        elif name is None:
            rows = [(each.name, each.count, each.keep, each.cursor) for each in streams]
            print_table(["Stream", "Items", "Keeps", "Cursor"], rows, "This job has no streams.")
        else:
            entries = bikesched.admin.follow(job_id, name, after=after)
            if name.strip() not in (names := [each.name for each in streams]):
                others = f" It has: {', '.join(names)}." if names else ""
                say(f"The job has no stream {name!r} so far.{others}", "yellow", stderr=True)
            async for entry in entries:
                print(_json_line(entry) if as_json else _line(entry), flush=True)


def _json_line(entry: Item[str] | Retracted) -> str:
    return json.dumps({"kind": "item" if isinstance(entry, Item) else "retracted", **plain(entry)})


def _line(entry: Item[str] | Retracted) -> str:
    what = entry.value if isinstance(entry, Item) else "(retracted: the items of its last attempt do not count)"
    return f"{printable(entry.step)}\t{printable(what)}"
