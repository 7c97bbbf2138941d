"""`bikesched queues`."""

from datetime import datetime, timedelta
from typing import Annotated

import typer

from bikesched._cli.options import current_user, time_option
from bikesched._cli.output import AsJson, cell, print_json, print_result, print_table, say, status
from bikesched._cli.registration import add_commands, group
from bikesched._cli.target import Target

Name = Annotated[str, typer.Argument(metavar="QUEUE", callback=lambda name: name.strip())]


async def list_(target: Target, as_json: AsJson = False) -> None:
    """List the queues, with their depth and age."""
    async with target.client() as bikesched:
        queues = await bikesched.admin.queues()
    if as_json:
        print_json(queues)
        return
    rows = []
    for q in queues:
        age = None if q.oldest_due_age is None else timedelta(seconds=q.oldest_due_age)
        state = status("paused" if q.paused else "active")
        live = q.scheduled, q.running, q.waiting
        rows.append((q.name, state, q.paused_by, q.paused_until, q.due, age, *live, q.nodes))
    headings = ["Queue", "State", "By", "Until", "Due", "Oldest due", "Scheduled", "Running", "Waiting", "Nodes"]
    print_table(headings, rows, "No queue has a live job or a handler.")


async def pause(
    name: Name,
    target: Target,
    until: Annotated[datetime | None, time_option("Resume automatically then, such as 30m.")] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Kept in the audit list.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pause a queue. Its running jobs continue."""
    async with target.client() as bikesched:
        known = [queue.name for queue in await bikesched.admin.queues()]
        await bikesched.queue(name).pause(until, actor=current_user(), reason=reason)
    if name not in known:
        say(f"Note: no job or handler uses {name!r} now. The queues are: {', '.join(known) or 'none'}.", stderr=True)
    facts = {"name": name, "paused": True, "paused_until": until}
    print_result(as_json, facts, f"Paused queue {name!r}{f' until {cell(until)}' if until else ''}.")


async def resume(name: Name, target: Target, as_json: AsJson = False) -> None:
    """Undo a pause."""
    async with target.client() as bikesched:
        paused = any(queue.name == name and queue.paused for queue in await bikesched.admin.queues())
        await bikesched.queue(name).resume(actor=current_user())
    message = f"Resumed queue {name!r}." if paused else f"Queue {name!r} was not paused."
    print_result(as_json, {"name": name, "paused": False, "paused_until": None}, message)


app = add_commands(group("List, pause and resume queues."), list_, pause, resume)
