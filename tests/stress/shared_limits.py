"""Steps that share limits: their handlers, and what the checker asks of them."""

import asyncio
import time
from collections import defaultdict

from bikesched import Limit, Rate
from bikesched._run.context import running

BUDGET = Limit("budget", rate=Rate(20, per=0.25))
COSTS = [3, 9, 3, BUDGET.rate.count, 1, 2, 1, 2]  # one burst, with cheap steps behind one that needs the whole budget
LEFT, RIGHT = Limit("left", concurrency=2), Limit("right", concurrency=1)
PAIRS = [(LEFT, RIGHT), (RIGHT, LEFT), (LEFT,), (RIGHT,), (LEFT,), (LEFT,)]
LEFTOVERS = """SELECT 'a place' FROM bikesched_limit_holders h JOIN bikesched_nodes n ON n.id = h.node_id
               WHERE n.stopped
               UNION ALL SELECT 'a step in line' FROM bikesched_limit_queue"""


class SharedLimits:
    def __init__(self, ledger):
        self._ledger = ledger

    async def metered(self, job):
        cost = COSTS[job.payload % len(COSTS)]
        await job.step("spend", self._spend, job.id, cost, time.monotonic(), limits={BUDGET: cost})

    async def paired(self, job):
        """Some want two limits, in either order. A deadlock would leave them waiting, and they would count as lost."""
        limits = PAIRS[job.payload % len(PAIRS)]
        await job.step("hold", self._hold, job.id, limits, limits=limits)

    async def _spend(self, job_id, cost, asked_at) -> None:
        self._ledger.note("spent", job_id, cost, asked_at)

    async def _hold(self, job_id, limits) -> int:
        began = time.monotonic()
        await asyncio.sleep(0.02)
        self._ledger.note("occupied", job_id, run := running.get().number, began, *(limit.name for limit in limits))
        return run


def overspent_windows(spent):
    """A cost was granted between its step's asking and its call. Only those that fit a window with both count in it."""
    calls = sorted((float(entry.details[1]), entry.at, int(entry.details[0])) for entry in spent)
    for first, (start, _, _) in enumerate(calls):
        total = sum(cost for _, called, cost in calls[first : first + 200] if called < start + BUDGET.rate.per)
        if total > BUDGET.rate.count:
            yield f"{total} was spent in one window under a rate of {BUDGET.rate.count}"


def overtaken_steps(spent, jobs, begins, ends):
    """Costly steps that waited once, undisturbed by a fault, and were passed by steps that came after them."""
    for costly in spent:
        in_line = ends.get((costly.subject, 1))
        if int(costly.details[0]) < BUDGET.rate.count or jobs[costly.subject]["run"] != 2 or in_line is None:
            continue
        # A stopped process may call long after its grant, so go by when the costly step asked for the last time.
        asked_at = float(costly.details[1])
        for other in spent:
            if (came := begins.get((other.subject, 1))) and came.at > in_line.at and other.at < asked_at:
                yield f"job {other.subject} passed the costly step of job {costly.subject}"


def occupied_spans(occupied, steps):
    """For each limit, the calls whose results were recorded. The others' nodes were dead, and held no place."""
    recorded = {(job_id, result) for job_id, name, result in steps if name == "hold"}
    spans = defaultdict(list)
    for entry in occupied:
        run, began, *names = entry.details
        for name in names if (entry.subject, run) in recorded else ():
            spans[name].append((float(began), entry.at))
    return {limit: spans[limit.name] for limit in (LEFT, RIGHT)}
