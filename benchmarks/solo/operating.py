"""The admin API, the web UI and the command line, on a large table."""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import httpx

from benchmarks.process import Send, started
from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import median_ms, settled, start_latency, work_off_rate
from bikesched import Bikesched
from bikesched._app.internal import short_id
from bikesched.web import BasicAuth, admin_app

PAGES = [
    *("/", "/names", "/name?name=job-7", "/failures", "/events", "/queues", "/recurring", "/nodes", "/audit"),
    *("/jobs", "/jobs?state=failed", "/jobs?error=absent", "/jobs?search=absent", "/jobs?group=tenant"),
    *("/confirm/retry?reference=order-4711", "/confirm/retry?state=failed", "/confirm/delete", "/schedule"),
]
DASHBOARD_REFRESH = 5  # seconds, the overview page's own interval

# Jobs are stored in batches of a hundred, a batch has one of 20 names, and a name one of 4 queues.
FILL = """
INSERT INTO bikesched_jobs (id, created_at, run_at, ended_at, priority, run, state, name, queue, payload, reference,
                            ending, error, group_key, recurrence_id)
SELECT (lpad(to_hex(n), 12, '0') || substr(md5(n::text), 1, 20))::uuid, at, at, at, 0, 1, $1,
       'job-' || n / 100 % 20, 'queue-' || n / 100 % 4, to_json(repeat('x', 100)), 'order-' || n,
       nullif($1, 'succeeded'),
       CASE WHEN $1 = 'failed' THEN jsonb_build_object('type', 'KeyError', 'message', 'no order ' || n) END,
       CASE WHEN $1 = 'succeeded' AND n % 10 = 0 THEN 'tenant' END,
       CASE WHEN $1 = 'succeeded' AND n % 10 = 1 THEN 'tick' END
FROM generate_series($2::integer, $3::integer - 1) n,
     LATERAL (SELECT now() - interval '1 day' + n / 100 * interval '1 s') AS created (at)
"""


def _browser(node: Bikesched) -> httpx.AsyncClient:
    app = admin_app(node, auth=BasicAuth("ops", "a password for this measurement"))
    login = ("ops", "a password for this measurement")
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost", auth=login)


async def _fill(dsn: str, state: str, start: int, end: int) -> None:
    async with connected(dsn) as database:
        await database.execute(FILL, state, start, end)
        await database.execute("VACUUM bikesched_jobs")  # as autovacuum would have while they piled up
    await settled(dsn)


@asynccontextmanager
async def _command_line(dsn: str) -> AsyncIterator[Callable[..., Awaitable[None]]]:
    """Yield a function that runs a command with its bytecode cached, as an installed command has."""

    async def command(*words: str) -> None:
        line = [sys.executable, "-m", "bikesched", *words, "--dsn", dsn]
        process = await asyncio.create_subprocess_exec(*line, stdout=asyncio.subprocess.DEVNULL, env=variables)
        if await process.wait():
            raise RuntimeError(f"bikesched {' '.join(words)} exited with {process.returncode}")

    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPYCACHEPREFIX": cache}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        await command("migrate", "--schema", "warm_up")
        yield command


async def large_table(dsn: str, scale: float) -> list[Figure]:
    failed, jobs, kept = int(100_000 * scale), int(2_000_000 * scale), int(5_000_000 * scale)
    usual = statistics.median([await work_off_rate(dsn, int(30_000 * scale)) for _ in range(3)])
    await _fill(dsn, "failed", 0, failed)
    await _fill(dsn, "succeeded", failed, jobs)
    async with Bikesched(dsn, work=False) as node, _command_line(dsn) as command:
        times = await _time_queries(node)
        figures = [Figure(f"With {jobs:,} jobs: {what}", ms, "ms", at_most=200) for what, ms in times.items()]
        for words in (["jobs", "list", "--json"], ["queues", "list"]):
            took = await median_ms(partial(command, *words))
            figures.append(Figure(f"`bikesched {' '.join(words)}`, Python's start included", took, "ms"))
        began = time.monotonic()
        selection = await node.admin.select("retry", state="failed")
        figures.append(Figure(f"Selecting {failed:,} failed jobs for a retry", time.monotonic() - began, "s"))
        began = time.monotonic()
        if await node.admin.retry(selection=selection.id) != failed:
            raise AssertionError("not every failed job was retried")
        figures.append(Figure(f"Retrying {failed:,} failed jobs", time.monotonic() - began, "s", at_most=10))
    figures.append(await _dashboard_cost(dsn, int(100_000 * scale)))
    await _fill(dsn, "succeeded", jobs, kept)
    rate = statistics.median([await work_off_rate(dsn, int(30_000 * scale)) for _ in range(3)])
    return [
        *figures,
        Figure(f"Work off beside {kept:,} kept jobs", rate / usual * 100, "% of usual", at_least=100 / 3),
        Figure("Median start there", statistics.median(await start_latency(dsn)), "ms"),
    ]


async def _time_queries(node: Bikesched) -> dict[str, float]:
    admin = node.admin
    [old] = (await admin.jobs(reference="order-4711")).items
    late = (await admin.jobs(created_before=old.created_at)).next
    cause = (await admin.failures())[0].error_group
    queries: dict[str, Callable[[], Awaitable[object]]] = {
        "`admin.jobs`, first page": admin.jobs,
        "`admin.jobs`, a late page": partial(admin.jobs, after=late),
        "`admin.jobs` by name and state": partial(admin.jobs, name="job-7", state="succeeded"),
        "`admin.jobs` by reference": partial(admin.jobs, reference="order-4711"),
        "`admin.jobs` by an error that none has": partial(admin.jobs, error="absent"),
        "`admin.jobs` by an error that all failures have": partial(admin.jobs, error="no order"),
        "`admin.jobs` by error group": partial(admin.jobs, error_group=cause),
        "`admin.jobs` by group": partial(admin.jobs, group="tenant"),
        "`admin.jobs` by recurrence": partial(admin.jobs, recurrence="tick"),
        "`admin.counts` by error": partial(admin.counts, error="no order"),
        "`admin.counts` by error group": partial(admin.counts, error_group=cause),
        "`admin.counts` by group": partial(admin.counts, group="tenant"),
        "`admin.search` by number": partial(admin.search, "#4711"),
        "`admin.search` by short id": partial(admin.search, short_id(old.id)),
        "`admin.search` for what none has": partial(admin.search, "absent"),
        "`admin.statistics`": admin.statistics,
        "`admin.attention`": admin.attention,
        "`admin.counts`": admin.counts,
        "`admin.queues`": admin.queues,
        "`admin.failures`": admin.failures,
    }
    times = {what: await median_ms(query) for what, query in queries.items()}

    async def first_visit(path: str) -> None:
        async with _browser(node) as browser:  # a new app, so that nothing is cached, not even a template
            (await browser.get(path)).raise_for_status()

    for path in [*PAGES, f"/jobs/{old.id}", f"/jobs/{old.id}/retry"]:
        times[f"page `{path.replace(str(old.id), 'ID')}`"] = await median_ms(partial(first_visit, path))
    return times


async def _watch_dashboard(send: Send, dsn: str) -> None:
    async with Bikesched(dsn, work=False) as node, _browser(node) as browser:
        (await browser.get("/")).raise_for_status()
        send("open")
        while True:
            await asyncio.sleep(DASHBOARD_REFRESH)
            (await browser.get("/")).raise_for_status()


async def _dashboard_cost(dsn: str, jobs: int) -> Figure:
    ratios = []
    for _ in range(3):
        with started(_watch_dashboard, dsn) as dashboard:
            await dashboard.receive()
            watched = await work_off_rate(dsn, jobs)
        ratios.append(watched / await work_off_rate(dsn, jobs))
    return Figure("What an open dashboard costs", (1 - statistics.median(ratios)) * 100, "% of throughput", at_most=5)


async def commands(dsn: str, scale: float) -> list[Figure]:
    """The time of each command, including Python's start-up."""
    lines = int(100_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.jsonl")
        path.write_text("".join(json.dumps({"number": n, "text": "x" * 80}) + "\n" for n in range(lines)))
        runs = {
            "migrate": ["migrate"],
            "publish": ["publish", "event", "key"],
            "schedule": ["schedule", "job"],
            f"schedule --file, {lines:,} lines": ["schedule", "job", "--file", str(path)],
        }
        async with _command_line(dsn) as command:
            return [
                Figure(f"`bikesched {title}`", await median_ms(partial(command, *words), times=1), "ms")
                for title, words in runs.items()
            ]


MEASUREMENTS = [large_table, commands]
