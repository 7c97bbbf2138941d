"""`bikesched recurring`."""

from typing import Annotated

import typer

from bikesched import Bikesched
from bikesched._cli.failures import ExitCode, Failure
from bikesched._cli.options import JobName, current_user
from bikesched._cli.output import AsJson, cell, print_fields, print_json, print_result, print_table, shortened, status
from bikesched._cli.registration import add_commands, group
from bikesched._cli.target import Target

Id = Annotated[str, typer.Argument(metavar="ID", help="For one that is declared on a handler, its job's name.")]


async def list_(target: Target, name: JobName = None, as_json: AsJson = False) -> None:
    """List the recurrences, with their next times."""
    async with target.client() as bikesched:
        found = await bikesched.admin.recurring(name=name)
    if as_json:
        print_json(found)
        return
    rows = []
    for r in found:
        last = r.last_state and status(r.last_state)
        rows.append(
            (r.id, r.name, r.rule, status(r.state), next(iter(r.upcoming), None), r.count, last, shortened(r.error))
        )
    print_table(["Id", "Job", "Rule", "State", "Next", "Runs", "Last run", "Error"], rows, "No recurrences match.")


async def show(recurrence_id: Id, target: Target, as_json: AsJson = False) -> None:
    """Show one recurrence."""
    async with target.client() as bikesched:
        info = await bikesched.recurring(await _meant(bikesched, recurrence_id)).info()
    if info is None:
        raise _unknown(recurrence_id)
    if as_json:
        print_json(info)
        return
    print_fields(
        {
            "Id": info.id,
            "Job": info.name,
            "Queue": info.queue,
            "Rule": info.rule,
            "State": status(info.state),
            "Paused": info.paused_by and f"by {info.paused_by} at {cell(info.paused_at)}",
            "Changed": info.changed_by and f"by {info.changed_by} at {cell(info.changed_at)}",
            "Missed ticks": info.missed,
            "Upcoming": info.upcoming,
            "Last due": info.last_due_at,
            "Runs": f"{info.count:,} of {info.limit:,}" if info.limit else info.count,
            "Until": info.until,
            "Live job": info.job_id,
            "Last job": info.last_job_id,
            "Last run": info.last_state and status(info.last_state),
            "Error": info.error,
        }
    )


async def pause(recurrence_id: Id, target: Target, as_json: AsJson = False) -> None:
    """Start no more occurrences."""
    await _control("pause", "Paused", recurrence_id, target, as_json)


async def resume(recurrence_id: Id, target: Target, as_json: AsJson = False) -> None:
    """Undo a pause."""
    await _control("resume", "Resumed", recurrence_id, target, as_json)


async def run_now(recurrence_id: Id, target: Target, as_json: AsJson = False) -> None:
    """Run one extra occurrence now."""
    await _control("run_now", "Asked for an extra run of", recurrence_id, target, as_json)


async def delete(recurrence_id: Id, target: Target, as_json: AsJson = False) -> None:
    """Remove a recurrence. One declared on a handler returns when a node next starts."""
    await _control("delete", "Deleted", recurrence_id, target, as_json)


async def _control(action: str, done: str, recurrence_id: str, target: Target, as_json: bool) -> None:
    async with target.client() as bikesched:
        recurrence_id = await _meant(bikesched, recurrence_id)
        if not await getattr(bikesched.recurring(recurrence_id), action)(actor=current_user()):
            raise _unknown(recurrence_id)
    print_result(as_json, {"id": recurrence_id, "action": action}, f"{done} recurrence {recurrence_id!r}.")


async def _meant(bikesched: Bikesched, typed: str) -> str:
    """The id without pasted spaces, unless a recurrence really has them."""
    return typed if typed == typed.strip() or await bikesched.recurring(typed).info() else typed.strip()


def _unknown(recurrence_id: str) -> Failure:
    return Failure(f"there is no recurrence {recurrence_id!r}; see `bikesched recurring list`", ExitCode.NOT_FOUND)


app = add_commands(group("List and control recurring jobs."), list_, show, pause, resume, run_now, delete)
