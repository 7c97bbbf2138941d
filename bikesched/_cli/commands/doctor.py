"""`bikesched doctor`: what is wrong, and what to do about it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal

import typer
from rich.table import Column, Table

from bikesched import Bikesched, DatabaseError, MailboxInfo, SchemaError
from bikesched._app.internal import listen_connector, node_of, schema_version
from bikesched._base.wording import plural
from bikesched._cli.failures import ExitCode
from bikesched._cli.options import duration_option
from bikesched._cli.output import AsJson, cell, console, print_json, status
from bikesched._cli.target import Target
from bikesched._store import diagnostics
from bikesched._store.diagnostics import ServerFacts
from bikesched._store.nodes import locks_left_behind

NOTIFICATION_TIMEOUT = 3.0
MANY_DEAD_ROWS = 100_000


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    message: str
    advice: str | None = None


async def doctor(
    target: Target,
    listen_dsn: Annotated[str | None, typer.Option(metavar="DSN", help="The nodes' listen_dsn, if any.")] = None,
    old_after: Annotated[timedelta | None, duration_option("When a transaction is old. Default: 5m.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the database and the jobs, and say what to do.

    It changes nothing, and exits with 1 if it finds a problem.
    """
    bikesched = target.bikesched(work=False, migrate=False, listen_dsn=listen_dsn)
    findings = [f async for f in _examine(bikesched, timedelta(minutes=5) if old_after is None else old_after)]
    problems = {finding.check for finding in findings if finding.status == "problem"}
    if as_json:
        print_json({"ok": not problems, "findings": findings})
    else:
        _print(findings)
    if problems:
        raise typer.Exit(ExitCode.DATABASE if problems & {"connection", "schema"} else ExitCode.FAILED)


async def _examine(bikesched: Bikesched, old_after: timedelta) -> AsyncIterator[Finding]:
    try:
        await bikesched.start()
    except SchemaError as error:
        yield Finding("connection", "ok", "the database answers")
        yield Finding("schema", "problem", str(error), "If it should be there, check --schema and the database's name.")
        return
    except DatabaseError as error:
        yield Finding("connection", "problem", str(error), "Check the DSN, its role, and that the server is running.")
        return
    try:
        node = node_of(bikesched)
        server, database = await diagnostics.server_facts(node.store), node.database
        yield Finding("connection", "ok", f"PostgreSQL {server['version']} at {database.connector}")
        yield Finding("schema", "ok", f"the tables in {database.schema!r} are at version {schema_version()}")
        yield _durability(server)
        yield await _notifications(bikesched)
        for finding in (
            *await _jobs(bikesched),
            *await _transactions(bikesched, old_after, server),
            *await _lost_nodes_locks(bikesched),
            *await _bloat(bikesched, server),
        ):
            yield finding
    finally:
        await bikesched.stop()


def _durability(server: ServerFacts) -> Finding:
    if off := [setting for setting in ("fsync", "synchronous_commit") if server.get(setting) == "off"]:
        message = f"with {' and '.join(off)} off, a crash of the server can lose committed jobs"
        return Finding("durability", "warning", message, f"Set {' and '.join(off)} to on.")
    return Finding("durability", "ok", "commits reach the disk")


async def _notifications(bikesched: Bikesched) -> Finding:
    advice = "Behind a pooler in transaction mode, give the nodes a direct connection to the same database: listen_dsn."
    try:
        arrived = await diagnostics.notification_arrives(
            node_of(bikesched).store, listen_connector(bikesched), NOTIFICATION_TIMEOUT
        )
    except DatabaseError as error:
        return Finding("notifications", "problem", f"cannot listen: {error}", advice)
    if arrived:
        return Finding("notifications", "ok", "they arrive, so jobs start at once")
    return Finding("notifications", "warning", "none arrives, so nodes poll and jobs start later", advice)


async def _jobs(bikesched: Bikesched) -> list[Finding]:
    attention, findings = await bikesched.admin.attention(), []
    for backlog in attention.unhandled:
        message = f"no live node handles {backlog.name!r} in queue {backlog.queue!r}: {plural(backlog.due, 'job')} due"
        advice = "Start a worker with that handler and queue. If the name is a mistake: `bikesched jobs cancel --name`."
        findings.append(Finding("handlers", "problem", message, advice))
    findings = findings or [Finding("handlers", "ok", "no due job lacks a node")]
    if count := attention.compensation_failed:
        advice = "Fix the cause, then `bikesched jobs retry --state compensation_failed`."
        findings.append(Finding("compensations", "problem", f"{plural(count, 'job')} could not be undone", advice))
    for name, count in attention.held.items():
        message = f"the handler of {name!r} has changed, and holds {plural(count, 'job')}"
        findings.append(Finding("held", "problem", message, "`bikesched jobs held` names the steps and the ways out."))
    for failing in attention.failing:
        advice = "See `bikesched stats` and `bikesched jobs failures`."
        findings.append(Finding("failures", "warning", f"the jobs of {failing.name!r} are failing", advice))
    for backlog in attention.behind:
        age = cell(timedelta(seconds=backlog.oldest_due_age))
        message = f"{backlog.name!r} in queue {backlog.queue!r} is {age} behind"
        findings.append(Finding("queues", "warning", message, "Add nodes or slots, or raise its limits."))
    findings += map(_mailbox_finding, attention.unread[:10])
    for queue in attention.paused_queues:
        findings.append(Finding("queues", "warning", f"{queue!r} is paused", "See `bikesched queues resume`."))
    for node in attention.dead_nodes:
        message = f"{node.name!r} (pid {node.pid}) died after {cell(node.seen_at)}"
        findings.append(Finding("nodes", "warning", message, "Live nodes take over its jobs. Look at its log."))
    return findings


def _mailbox_finding(mailbox: MailboxInfo) -> Finding:
    which, unread = f"{mailbox.name!r} for the key {mailbox.key!r}", plural(mailbox.unread, "message")
    if mailbox.in_doubt:
        message = f"a crash has left {plural(mailbox.in_doubt, 'message')} in doubt in {which}"
        advice = "See `bikesched mailboxes show`. Then retry the job that took one, or `redeliver` or `discard` it."
    elif mailbox.holder is None:
        message = f"no job holds {which}: {unread} unread"
        advice = "Retry the job that held it, or start one. Or see `bikesched mailboxes discard`."
    else:
        message = f"job {mailbox.holder} holds {which}, and has left {unread} unread"
        advice = "`bikesched jobs show` says what it is doing instead."
    return Finding("mailboxes", "warning", message, advice)


async def _transactions(bikesched: Bikesched, old_after: timedelta, server: ServerFacts) -> list[Finding]:
    findings = [
        Finding(
            "transactions",
            "warning",
            f"{old['holder']} has been open for {cell(old['age'])}, which keeps vacuum from removing dead rows",
            f"Let it end, or run {old['remedy']}. idle_in_transaction_session_timeout prevents most of these.",
        )
        for old in await diagnostics.old_transactions(node_of(bikesched).store, old_after)
    ]
    whose = "" if server["sees_all_sessions"] else " of this role (seeing others' takes pg_read_all_stats)"
    return findings or [Finding("transactions", "ok", f"none{whose} is older than {cell(old_after)}")]


async def _lost_nodes_locks(bikesched: Bikesched) -> list[Finding]:
    advice = "Run that as a superuser. Nodes that all log in as one role need no grant."
    problems = await node_of(bikesched).store.run(locks_left_behind)
    return [Finding("grants", "problem", problem, advice) for problem in problems]


async def _bloat(bikesched: Bikesched, server: ServerFacts) -> list[Finding]:
    tables = await diagnostics.bloated_tables(node_of(bikesched).store, MANY_DEAD_ROWS)
    findings = [
        Finding(
            "bloat",
            "warning",
            f"{table['name']} ({table['size']}) has {table['dead']:,} dead rows and {table['live']:,} live ones",
            "That is normal for a minute after a burst. "
            f"If it lasts, end old transactions and run VACUUM {table['name']}.",
        )
        for table in tables
    ]
    if server["autovacuum"] == "off":
        findings.append(Finding("bloat", "problem", "autovacuum is off, so the tables only grow", "Set it to on."))
    return findings or [Finding("bloat", "ok", "vacuum keeps up")]


def _print(findings: list[Finding]) -> None:
    grid = Table.grid(Column(no_wrap=True), Column(no_wrap=True, style="bold"), Column(overflow="fold"), padding=(0, 2))
    for finding in findings:
        grid.add_row(status(finding.status), finding.check, cell(finding.message))
        if finding.advice:
            grid.add_row("", "", cell(f"-> {finding.advice}"))
    console().print(grid)
