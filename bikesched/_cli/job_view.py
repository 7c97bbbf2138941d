"""One job, laid out for a person who wants to know why it is stuck."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from bikesched import ErrorInfo, HistoryEntry, JobDetail, Progress, StepInfo, Wait
from bikesched._cli.output import cell, console, print_fields, printable, say, shortened, status, table

MAX_STEPS = 200  # laying out a row takes over half a millisecond

_OBSTACLES = {
    "dead_node": "its node is dead",
    "unhandled": "no live node handles its name and queue",
    "paused": "its queue is paused",
    "diverged": "its handler has changed",
    "map": "its parent's map is at its parallelism limit",
    "unique": "an earlier job holds its unique key",
    "group": "its group is at its limit, or has earlier jobs",
    "concurrency": "its name is at its concurrency limit",
    "rate": "its name or its group has a rate limit",
}


def print_job(detail: JobDetail, history: Sequence[HistoryEntry]) -> None:
    print_fields(_facts(detail))
    recorded = [step for step in detail.info.steps if step.kind != "defaults"]
    shown = _most_telling(recorded)
    steps = [
        (s.name, s.kind, _state(s), s.attempts or None, s.started_at, _note(s), detail.step_results.get(s.name))
        for s in shown
    ]
    _section(["Step", "Kind", "State", "Attempts", "Started", "Note", "Result"], steps)
    if len(shown) < len(recorded):
        say(f"These are {len(shown)} of {len(recorded):,} steps. --json has all.", "dim")
    mailboxes = [(m.name, m.key, m.unread, m.oldest_sent_at, m.holder or "no job") for m in detail.mailboxes]
    _section(["Mailbox", "Key", "Unread", "Oldest", "Held by"], mailboxes)
    missed = [(e.name, e.key, e.published_at, e.why.replace("_", " ")) for e in detail.missed_events]
    _section(["Event not taken", "Key", "Published", "Why"], missed)
    changes = [
        (e.at, status(e.state) if e.state else e.action, e.actor or e.node, e.reason or shortened(e.error))
        for e in history
    ]
    _section(["History", "Change", "By", "Note"], changes)
    if detail.info.error is not None:
        _print_error(detail.info.error)


def _most_telling(steps: Sequence[StepInfo]) -> list[StepInfo]:
    """Those that have not succeeded and then the latest, in their own order."""
    kept = sorted(range(len(steps)), key=lambda n: (steps[n].state != "succeeded", n))[-MAX_STEPS:]
    return [steps[n] for n in sorted(kept)]


def _awaited(wait: Wait) -> str:
    return wait.kind if wait.limit is None else f"limit {wait.limit!r}"


def _facts(detail: JobDetail) -> Mapping[str, object]:
    job = detail.info
    return {
        "Id": job.id,
        "Name": job.name,
        "State": status(job.state) + (" (being undone)" if job.compensating else ""),
        "Blocked because": [_OBSTACLES.get(obstacle, obstacle) for obstacle in detail.obstacles],
        "Held because": detail.divergence,
        "Waiting for": [f"{_awaited(wait)} since {cell(wait.since)}" for wait in detail.waits[:10]],
        "Deleted": "it goes once it, or its parent, has been undone" if detail.deleting else None,
        "Cancel reason": job.cancel_reason,
        "Queue": job.queue,
        "Priority": job.priority or None,
        "Attempt": f"{job.attempt} of {detail.max_attempts}" if detail.max_attempts else job.attempt,
        "Restarts": job.restarts or None,
        "Node": detail.node,
        "Progress": job.progress and _progress(job.progress),
        "Reference": job.reference,
        "Idempotency key": job.idempotency_key,
        "Group": job.group,
        "Parent": job.parent_id,
        "Children": [f"{count:,} {state}" for state, count in detail.children.items()],
        "Recurrence": job.recurrence_id,
        "Created": job.created_at,
        "Due": None if job.state.ended else job.run_at,
        "Started": job.started_at,
        "Ended": job.ended_at,
        "Payload": detail.payload,
        "Result": detail.result,
    }


def _progress(progress: Progress) -> str:
    total = "?" if progress.total is None else f"{progress.total:,.15g}"
    return f"{progress.done:,.15g} of {total} {progress.message or ''}"


def _state(step: StepInfo) -> Text:
    return status("interrupted" if step.interrupted else step.state)


def _note(step: StepInfo) -> str:
    parts = ["took the new code" if step.kind == "patch" else shortened(step.error)]
    if step.state == "waiting":
        parts.append(" or ".join(f"for {name} with key {key}" for name, key in step.events + step.mailboxes))
        parts.append(f"until {cell(step.wake_at)}" if step.wake_at else "")
    return ", ".join(filter(None, parts))


def _section(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        console().print("", table(headings, rows), sep="\n")


def _print_error(error: ErrorInfo) -> None:
    console().print(Text("\n" + printable(error.traceback.rstrip() or str(error), lines=True), "red"), soft_wrap=True)
