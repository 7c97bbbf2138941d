"""The tree of commands."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from bikesched._cli.commands import (
    check,
    demo,
    doctor,
    events,
    groups,
    jobs,
    limits,
    mailboxes,
    migrate,
    nodes,
    overview,
    queues,
    recurring,
    reencrypt,
    schedule,
    ui,
    worker,
)
from bikesched._cli.failures import report
from bikesched._cli.registration import add_commands, group
from bikesched._cli.target import Dsn, Schema

app = group("Durable jobs, steps and waits on PostgreSQL. Start with `bikesched demo`.")
add_commands(app, demo.demo, worker.worker, ui.ui, migrate.migrate, doctor.doctor, check.check, reencrypt.reencrypt)
add_commands(app, schedule.schedule, schedule.publish, mailboxes.send)
add_commands(app, events.events, nodes.nodes, overview.stats, overview.audit)
add_commands(app, groups.groups)
app.add_typer(jobs.app, name="jobs")
app.add_typer(limits.app, name="limits")
app.add_typer(mailboxes.app, name="mailboxes")
app.add_typer(queues.app, name="queues")
app.add_typer(recurring.app, name="recurring")


def _show_version(wanted: bool) -> None:
    if wanted:
        print("bikesched", version("bikesched"))
        raise typer.Exit


@app.callback()
def _before_the_command(
    dsn: Dsn = None,
    schema: Schema = None,
    _version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Commands read these options from the root context."""


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        return int(app(arguments, prog_name="bikesched", standalone_mode=False) or 0)
    except Exception as error:
        return report(error)
