"""`bikesched jobs resolve`, and the options and the preview of `bikesched jobs retry`."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from bikesched import InvalidArgument, RetryPlan
from bikesched._app.internal import ACTS_ON, WrittenResult
from bikesched._base.wording import plural
from bikesched._cli.failures import Failure
from bikesched._cli.options import current_user
from bikesched._cli.output import AsJson, print_json, print_result, say
from bikesched._cli.target import Target

MOST_PLANS = 100

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say which steps would run again, and change nothing.")]
Later = Annotated[
    str | None, typer.Option(metavar="keep|redo", help="What to do with completed steps after one that was undone.")
]


@dataclass
class RetryOptions:
    later: Later = None
    new_keys: Annotated[bool, typer.Option("--new-keys", help="Give every step that runs again a new key.")] = False
    from_step: Annotated[str | None, typer.Option(metavar="STEP", help="Undo and redo this step and all after it.")] = (
        None
    )


async def resolve(
    job_id: Annotated[str, typer.Argument(metavar="ID")],
    step: Annotated[str, typer.Argument(metavar="STEP")],
    target: Target,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="Its result. --app checks the type.")] = None,
    no_effect: Annotated[bool, typer.Option("--no-effect", help="It had no effect, or you have undone it.")] = False,
    later: Later = None,
    as_json: AsJson = False,
) -> None:
    """Settle a failed step or an unknown outcome, and let the job or its undoing continue."""
    if no_effect == (result is not None):
        raise InvalidArgument("give either --result or --no-effect")
    outcome: dict[str, Any] = {"no_effect": True} if result is None else {"result": WrittenResult(result)}
    outcome["later"] = later
    async with target.client() as bikesched:
        await bikesched.admin.resolve(job_id, step, actor=current_user(), **outcome)
    print_result(as_json, {"changed": 1}, f"Resolved step {step!r}.")


async def show_plans(
    ids: list[str] | None, filters: dict[str, Any], how: RetryOptions, target: Target, as_json: bool
) -> None:
    """Print the plans for the named jobs, or for the newest that match. Fails if any would be refused."""
    more = False
    async with target.client() as bikesched:
        if not ids:
            page = await bikesched.admin.jobs(limit=MOST_PLANS, **{"state": ACTS_ON["retry"], **filters})
            ids, more = [str(job.id) for job in page], page.next is not None
        plans = [await bikesched.admin.preview_retry(job_id, **vars(how)) for job_id in ids]
    if as_json:
        print_json(plans)
    else:
        for plan in plans:
            _print_plan(plan)
    if more or not plans:
        say(f"Only the newest {MOST_PLANS} are shown." if more else "No jobs match.", "dim", stderr=True)
    if refused := sum(plan.refusal is not None for plan in plans):
        raise Failure(f"{plural(refused, 'job')} would refuse")


def _print_plan(plan: RetryPlan) -> None:
    if plan.refusal is not None:
        say(f"Job {plan.job_id} would refuse: {plan.refusal}", "red")
        return
    what = "try its undoing again" if plan.only_undoing else "go on"
    say(
        f"Job {plan.job_id} would {what}" + (f", with {plural(plan.children, 'child job')}" if plan.children else ""),
        "bold",
    )
    for step in plan.steps:
        say(f"  {step.name}{'' if step.job_id == plan.job_id else f' of child {step.job_id}'}: {step}")
