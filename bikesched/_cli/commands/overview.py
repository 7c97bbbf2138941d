"""`bikesched stats` and `bikesched audit`: what is wrong now, and who did what."""

import json
from datetime import timedelta
from typing import Annotated, cast

import typer

from bikesched._cli.options import After, JobName, Limit, duration_option
from bikesched._cli.output import AsJson, print_json, print_page, print_table, shortened, status
from bikesched._cli.target import Target
from bikesched._model.audit import AuditKind


async def stats(
    target: Target,
    name: JobName = None,
    period: Annotated[timedelta | None, duration_option("How far back to count. Default: 1h.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the job names by failures, backlog age and run time."""
    async with target.client() as bikesched:
        names = await bikesched.admin.statistics(name, period=timedelta(hours=1) if period is None else period)
    if as_json:
        print_json(names)
        return
    rows = []
    for s in names:
        age = None if s.oldest_due_age is None else timedelta(seconds=s.oldest_due_age)
        run_times = [seconds and f"{seconds:,.3f} s" for seconds in (s.median_run_time, s.p95_run_time)]
        counts = s.succeeded, s.failed_attempts, s.failed_steps, s.failed, s.due
        rows.append((s.name, status("problem" if s.failing else "ok"), *counts, age, *run_times))
    failures = ["Failed attempts", "Failed steps", "Failed jobs"]
    print_table(["Name", "State", "Succeeded", *failures, "Due", "Oldest due", "Median", "95%"], rows, "No jobs yet.")


async def audit(
    target: Target,
    kind: Annotated[
        str | None, typer.Option("--kind", metavar="KIND", help="jobs, queue, recurrence, event, mailbox or limit.")
    ] = None,
    subject: Annotated[str | None, typer.Option(metavar="NAME", help="Of this name or recurrence.")] = None,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="By this user or node.")] = None,
    job: Annotated[str | None, typer.Option(metavar="ID", help="On this job, also if it is deleted.")] = None,
    limit: Limit = 50,
    after: After = None,
    as_json: AsJson = False,
) -> None:
    """List what operators did, newest first."""
    async with target.client() as bikesched:
        page = await bikesched.admin.audit(
            kind=cast(AuditKind | None, kind), subject=subject, actor=actor, job=job, limit=limit, after=after
        )
    rows = []
    for e in page:
        detail = shortened(json.dumps(e.detail, ensure_ascii=False)) if e.detail else None
        rows.append(
            (e.at, e.actor, e.action, e.kind, e.subject, e.count if e.kind == "jobs" else None, detail, e.reason)
        )
    headings = ["When", "Who", "Action", "Kind", "Subject", "Jobs", "Detail", "Reason"]
    print_page(page, as_json, headings, rows, "No actions match.")
