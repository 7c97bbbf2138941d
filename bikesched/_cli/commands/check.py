"""`bikesched check`: whether a deploy would hold or fail jobs that are in flight."""

import time
from typing import Annotated

import typer

from bikesched._app.check import CheckReport, check_live_jobs
from bikesched._base.wording import plural
from bikesched._cli.failures import ExitCode
from bikesched._cli.output import AsJson, print_json, print_table, say
from bikesched._cli.target import Application, Dsn, Schema, Target

PROGRESS_INTERVAL = 2.0


async def check(
    application: Application,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Replay at most this many jobs.")] = None,
    dsn: Dsn = None,
    schema: Schema = None,
    as_json: AsJson = False,
) -> None:
    """Replay the jobs in flight against this code, before you deploy it.

    It runs no step and writes nothing. It exits with 1 if a job would be held or would fail.
    """
    shown_at = time.monotonic()

    def show_progress(report: CheckReport) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= PROGRESS_INTERVAL:
            shown_at = time.monotonic()
            say(f"{_summary(report)} so far", "dim", stderr=True)

    async with Target(dsn, schema, application).client() as bikesched:
        report = await check_live_jobs(bikesched, sample, show_progress)
    problems = report.problems
    if as_json:
        print_json({"ok": not problems, "checked": report.checked, "problems": problems})
    else:
        if problems:
            print_table(
                ["Handler", "Jobs", "Cause", "Id"], [(p.name, p.count, p.cause, p.example_id) for p in problems]
            )
        say(f"{_summary(report)}.")
    if problems:
        raise typer.Exit(ExitCode.FAILED)


def _summary(report: CheckReport) -> str:
    count = sum(problem.count for problem in report.problems)
    return f"Replayed {plural(report.checked, 'job')}: {f'{count:,}' if count else 'none'} would be held or fail"
