"""`bikesched limits`."""

from datetime import timedelta
from typing import Annotated

import typer

from bikesched import LimitInfo
from bikesched._cli.options import current_user
from bikesched._cli.output import AsJson, print_json, print_result, print_table
from bikesched._cli.registration import add_commands, group
from bikesched._cli.target import Target


async def list_(
    target: Target,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this one, and who waits for it.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="The most to list.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List the limits, with their use and their pauses."""
    async with target.client() as bikesched:
        found = await bikesched.admin.limits(name=name, limit=limit)
    if as_json:
        print_json(found)
        return
    headings = ["Limit", "Key", "Rate", "Places", "Paused until", "Waiting", "Longest wait"]
    print_table(headings, list(map(_row, found)), "No limit is in use." if name is None else f"{name!r} is not in use.")
    waiters = [(w.job_id, w.name, w.step, each.key, w.cost, w.since) for each in found for w in each.waiters]
    if name is not None and waiters:
        print_table(["Waiting job", "Name", "Step", "Key", "Cost", "Since"], waiters, "")


def _row(info: LimitInfo) -> tuple[object, ...]:
    name = info.name if info.kind == "limit" else f"{info.name} (handler)"
    rate = info.rate_count and f"{info.used:,} of {info.rate_count:,} in {info.rate_per:g} s"
    places = info.concurrency and f"{info.running:,} of {info.concurrency:,}"
    wait = None if info.longest_wait is None else timedelta(seconds=info.longest_wait)
    return name, info.key, rate, places, info.paused_until, info.waiting, wait


async def resume(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    target: Target,
    key: Annotated[str | None, typer.Option(metavar="TEXT", help="Of this key's copy.")] = None,
    as_json: AsJson = False,
) -> None:
    """End the pause that a RetryAfter has put on a limit."""
    async with target.client() as bikesched:
        resumed = await bikesched.admin.resume_limit(name, key=key, actor=current_user())
    subject = repr(name) if key is None else f"{name!r} of {key!r}"
    message = f"Resumed limit {subject}." if resumed else f"Limit {subject} was not paused."
    print_result(as_json, {"name": name, "key": key, "resumed": resumed}, message)


app = add_commands(group("Show how limits are used, and end their pauses."), list_, resume)
