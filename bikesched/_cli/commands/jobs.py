"""`bikesched jobs`: finding jobs, and retrying, cancelling or deleting them."""

import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import typer

from bikesched import DeleteCount, InvalidArgument, JobInfo, JobState, RetryCount, RetryRefused, Selection
from bikesched._app.admin.filters import refuse_blanks
from bikesched._app.internal import Action
from bikesched._base.wording import plural
from bikesched._cli.commands.retrying import DryRun, RetryOptions, resolve, show_plans
from bikesched._cli.commands.streams import stream
from bikesched._cli.failures import ExitCode, Failure
from bikesched._cli.job_view import print_job
from bikesched._cli.options import After, JobName, Limit, current_user, split_commas, time_option
from bikesched._cli.output import (
    AsJson,
    plain,
    print_json,
    print_page,
    print_result,
    print_table,
    say,
    shortened,
    status,
)
from bikesched._cli.registration import add_commands, group
from bikesched._cli.signals import interruptible
from bikesched._cli.target import Target

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="The jobs. Or choose them with filters.")]
Queue = Annotated[str | None, typer.Option(metavar="NAME", help="In this queue.")]

_HEADINGS = ["Id", "Name", "Queue", "State", "Reference", "Created", "Error"]
_DONE: dict[Action, str] = {
    "retry": "Retried",
    "cancel": "Cancelled",
    "run_now": "Woke",
    "accept_changes": "Accepted the changes for",
    "delete": "Deleted",
}


@dataclass
class Filters:
    state: Annotated[list[str] | None, typer.Option(metavar="A,B", help=f"Of: {', '.join(JobState)}.")] = None
    name: JobName = None
    queue: Queue = None
    reference: Annotated[str | None, typer.Option(metavar="KEY", help="With this reference.")] = None
    search: Annotated[str | None, typer.Option(metavar="KEY", help="By id, reference or idempotency key.")] = None
    parent: Annotated[str | None, typer.Option(metavar="ID", help="The children of this job.")] = None
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="With this in their error.")] = None
    error_group: Annotated[str | None, typer.Option(metavar="ID", help="In this group of `jobs failures`.")] = None
    group: Annotated[str | None, typer.Option(metavar="KEY", help="Scheduled with this group.")] = None
    recurrence: Annotated[str | None, typer.Option(metavar="ID", help="The runs of this recurrence.")] = None
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Running on this node, or when it died.")] = None
    event: Annotated[str | None, typer.Option(metavar="ID", help="Those that took this event.")] = None
    since: Annotated[datetime | None, time_option("Created since then, such as 2h (ago).", past=True)] = None
    before: Annotated[datetime | None, time_option("Created before then.", past=True)] = None

    def keywords(self) -> dict[str, Any]:
        renamed = {"since": "created_after", "before": "created_before"}
        values = vars(self) | {"state": split_commas(self.state)}
        return {renamed.get(name, name): value for name, value in values.items() if value is not None}


@dataclass
class BulkOptions:
    everything: Annotated[bool, typer.Option("--all", help="Every job, where no filter is given.")] = False
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before changing jobs by filter.")] = False
    as_json: AsJson = False


async def list_(
    filters: Filters, target: Target, limit: Limit = 50, after: After = None, as_json: AsJson = False
) -> None:
    """List jobs, newest first."""
    async with target.client() as bikesched:
        page = await bikesched.admin.jobs(limit=limit, after=after, **filters.keywords())
    print_page(page, as_json, _HEADINGS, map(_row, page), "No jobs match.")


async def search(
    text: Annotated[str, typer.Argument(metavar="TEXT")],
    filters: Filters,
    target: Target,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """Find jobs by an id, a short id, or part of a reference or key."""
    async with target.client() as bikesched:
        jobs = await bikesched.admin.search(text, limit, **filters.keywords())
    if as_json:
        print_json(jobs)
    else:
        print_table(_HEADINGS, map(_row, jobs), "No jobs match.")


def _row(job: JobInfo) -> tuple[object, ...]:
    error = next((step.error for step in job.steps if step.error and step.ended_at is None), job.error)
    return job.id, job.name, job.queue, status(job.state), job.reference, job.created_at, shortened(error)


async def show(
    job_id: Annotated[str, typer.Argument(metavar="ID")],
    target: Target,
    payloads: Annotated[bool, typer.Option("--payloads", help="Show its payload and results too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show one job: its steps, what blocks it, its error and its history."""
    async with target.client() as bikesched:
        detail, history = await bikesched.admin.job(job_id, values=payloads), await bikesched.admin.history(job_id)
    if as_json:
        fields = plain(detail)
        print_json(fields.pop("info") | fields | {"history": history})
    else:
        print_job(detail, history)


async def counts(filters: Filters, target: Target, as_json: AsJson = False) -> None:
    """Count the jobs in each state."""
    async with target.client() as bikesched:
        found = await bikesched.admin.counts(**filters.keywords())
    if as_json:
        print_json(plain(found) | {"estimated": sorted(found.estimated)})
        return
    rows = [(status(state), f"about {n:,}" if state in found.estimated else n) for state, n in found.items()]
    print_table(["State", "Jobs"], rows)


async def failures(target: Target, name: JobName = None, queue: Queue = None, as_json: AsJson = False) -> None:
    """Group the failed jobs by cause."""
    async with target.client() as bikesched:
        groups = await bikesched.admin.failures(name=name, queue=queue)
    if as_json:
        print_json(groups)
        return
    rows = [
        (f"{g.count:,}{'+' * g.at_least}", g.name, status(g.state), shortened(g.example), g.last_at, g.error_group)
        for g in groups
    ]
    print_table(["Jobs", "Name", "State", "Error", "Latest", "Error group"], rows, "No jobs have failed.")


async def held(target: Target, name: JobName = None, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the jobs that are held because their handlers have changed."""
    async with target.client() as bikesched:
        jobs = await bikesched.admin.held(name=name, limit=limit)
    if as_json:
        print_json(jobs)
        return
    rows = [(job.id, job.name, job.reference, job.divergence) for job in jobs]
    print_table(["Id", "Name", "Reference", "Why"], rows, "No jobs are held.")


async def retry(
    filters: Filters, how: RetryOptions, bulk: BulkOptions, target: Target, ids: Ids = None, dry_run: DryRun = False
) -> None:
    """Let failed or cancelled jobs continue from where they stopped."""
    if dry_run:
        await show_plans(ids, filters.keywords(), how, target, bulk.as_json)
    elif how.from_step is not None and not ids:
        raise InvalidArgument("--from-step needs the jobs' ids")
    else:
        await _change("retry", ids, filters, bulk, target, **vars(how))


async def cancel(
    filters: Filters,
    bulk: BulkOptions,
    target: Target,
    ids: Ids = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Kept with each job.")] = None,
    compensate: Annotated[bool, typer.Option(help="Undo their completed steps.")] = True,
) -> None:
    """Cancel jobs that have not ended."""
    await _change("cancel", ids, filters, bulk, target, reason=reason, compensate=compensate)


async def run_now(filters: Filters, bulk: BulkOptions, target: Target, ids: Ids = None) -> None:
    """End jobs' delays, sleeps and pauses before a retry."""
    await _change("run_now", ids, filters, bulk, target)


async def accept_changes(filters: Filters, bulk: BulkOptions, target: Target, ids: Ids = None) -> None:
    """Let held jobs run the steps that a deploy has added behind them."""
    await _change("accept_changes", ids, filters, bulk, target)


async def delete(filters: Filters, bulk: BulkOptions, target: Target, ids: Ids = None) -> None:
    """Delete jobs. Live ones are cancelled and undone first."""
    await _change("delete", ids, filters, bulk, target)


async def _change(
    action: Action, ids: list[str] | None, filters: Filters, bulk: BulkOptions, target: Target, **options: Any
) -> None:
    chosen: dict[str, Any] = filters.keywords() | ({"id": ids} if ids else {})
    refuse_blanks(chosen)
    if not chosen and not bulk.everything:
        raise InvalidArgument("name the jobs by id, or by a filter such as --state. To mean every job, pass --all")
    left_out = 0
    async with target.client() as bikesched:
        named = {(await bikesched.job(job_id).info()).id for job_id in ids or ()}  # so that a typo changes nothing
        chosen["all"] = bulk.everything
        if not ids and not bulk.yes:
            how = {name: value for name, value in options.items() if name != "reason"}
            selection = await bikesched.admin.select(action, **how, **chosen)
            _confirm(selection)
            chosen, left_out = {"selection": selection.id}, selection.refused
        plans = [await bikesched.admin.preview_retry(job_id, **options) for job_id in named if action == "retry"]
        count = await getattr(bikesched.admin, action)(actor=current_user(), **options, **chosen)
        refused = left_out + count.refused if isinstance(count, RetryCount) else 0
        refusals = [plan for plan in plans if plan.refusal] if refused else []
    result, message = {"changed": count}, f"{_DONE[action]} {plural(count, 'job')}."
    if refused:
        result["refused"] = refused
        message += f" {plural(refused, 'job')} refused; --dry-run says why."
    if pending := count.pending if isinstance(count, DeleteCount) else 0:
        result["pending"] = pending
        message += f" {plural(pending, 'job')} will be deleted once undone."
    print_result(bulk.as_json, result, message)
    if refusals:
        raise Failure("\n".join(str(RetryRefused(plan.job_id, plan.refusal or "")) for plan in refusals))
    if (unchanged := len(named) - count - pending) > 0:
        raise Failure(f"left {plural(unchanged, 'job')} unchanged; `bikesched jobs show` gives the state")


def _confirm(selection: Selection) -> None:
    action, count = selection.action, selection.count
    jobs = f"{action.replace('_', ' ')} {plural(count, 'job')}"
    if needed := selection.needed_by_parents:
        say(f"Left out, as their parents may still need them: {plural(needed, 'job')}.", stderr=True)
    if action == "delete" and selection.live:
        say(f"{plural(selection.live, 'job')} will first be cancelled and undone.", stderr=True)
    if action == "delete" and selection.not_undone:
        say(f"{plural(selection.not_undone, 'job')} could not be undone. That work will stay done.", stderr=True)
    if count and sys.stdin.isatty():
        for cause in selection.messages:
            say(f"{cause.count:>9,}  {shortened(cause.message)}", stderr=True)
            if cause.other_message:
                say(f"{'or':>9}  {shortened(cause.other_message)}", stderr=True)
        with interruptible():
            typer.confirm(f"{jobs.capitalize()}?", abort=True, err=True)
    elif count and action in ("cancel", "accept_changes", "delete"):
        raise Failure(f"this would {jobs}; pass --yes to confirm", ExitCode.BAD_INPUT)


app = add_commands(
    group("Find, retry, cancel and delete jobs."),
    list_,
    search,
    show,
    stream,
    counts,
    failures,
    held,
    retry,
    resolve,
    cancel,
    run_now,
    accept_changes,
    delete,
)
