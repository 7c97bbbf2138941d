"""Compares the tables with the ledger, once a scenario is over.

A job's result is the number of the run that produced it, and a step's result names the call that produced it.
"""

import json
import time
from collections import Counter, defaultdict
from itertools import accumulate, pairwise

from tests.streams.narration import fault_in
from tests.stress import conversations, shared_limits
from tests.stress.workload import CHILDREN, CONCURRENCY, FLOOD, RATE

BALLAST = "ballast"  # the name of jobs that only make the table large, and never run
JOBS = f"""SELECT id::text, name, state, run, result, date_part('epoch', started_at) AS started_at, parent_id::text,
                 error->>'message' AS error FROM all_jobs
           WHERE name <> '{BALLAST}'"""
LIVE = ("scheduled", "running", "waiting")


class Checker:
    def __init__(self, ledger, report, restart_within):
        self._read = ledger.read
        self._report = report
        self._violation = report.violation
        self._restart_within = restart_within

    async def check(self, connection):
        self._jobs = {job["id"]: job for job in await connection.fetch(JOBS)}
        self._begins = self._by_run("begin")
        self._ends = self._by_run("end")
        self._report.jobs += len(self._jobs)
        self._report.kills_and_stops += len(self._read("killed")) + len(self._read("paused"))
        self._check_every_job_ended()
        self._check_accepted_once()
        self._check_recorded_once(await connection.fetch("SELECT DISTINCT id FROM rewritten"))
        self._check_steps(await connection.fetch("SELECT job_id::text, name, result FROM all_steps"))
        self._check_money(dict(await connection.fetch("SELECT id, balance FROM accounts")))
        self._check_events()
        self._check_messages(await connection.fetch(conversations.IN_DOUBT))
        self._check_children()
        self._check_streams()
        self._check_limits()
        await self._check_shared_limits(connection)
        self._check_turns()
        self._check_recurrence()
        self._measure_takeovers()

    def _by_run(self, kind):
        entries = {}
        for entry in self._read(kind):
            if (run := (entry.subject, int(entry.details[0]))) in entries:
                self._violation("doubly recorded", f"one claim of job {entry.subject} ran twice")
            entries[run] = entry
        return entries

    def _subjects(self, kind):
        return {entry.subject for entry in self._read(kind)}

    def _named(self, name):
        return [job for job in self._jobs.values() if job["name"] == name]

    def _acknowledged(self):
        return {job_id for entry in self._read("acknowledged") for job_id in entry.details}

    def _check_every_job_ended(self):
        for job_id in self._acknowledged() - self._jobs.keys():
            self._violation("lost", f"job {job_id} was acknowledged and does not exist")
        fates = dict.fromkeys(self._subjects("doomed"), "failed") | dict.fromkeys(
            self._subjects("cancelled") - self._subjects("retried"), "cancelled"
        )
        for job_id, job in self._jobs.items():
            if (state := job["state"]) in LIVE:
                if job["name"] != "tick":
                    self._violation("lost", f"{job['name']} job {job_id} is still {state}")
            elif state != fates.get(job_id, "succeeded"):
                self._violation("wrong ending", f"{job['name']} job {job_id} is {state}: {job['error']}")
            elif state == "succeeded" and (job_id, job["run"]) not in self._begins:
                self._violation("lost", f"{job['name']} job {job_id} succeeded without its handler")

    def _check_accepted_once(self):
        for job_id in self._jobs.keys() - self._acknowledged():
            if (job := self._jobs[job_id])["name"] not in ("tick", "conversation", "child"):
                self._violation("doubly recorded", f"{job['name']} job {job_id} exists, and no caller was given it")
        holders = {}
        for entry in self._read("keyed"):
            if holders.setdefault(entry.subject, entry.details) != entry.details:
                self._violation("doubly recorded", f"idempotency key {entry.subject} has two jobs")

    def _check_recorded_once(self, rewritten):
        for job_id in {str(job_id) for [job_id] in rewritten} - self._subjects("retried"):
            self._violation("doubly recorded", f"job {job_id} was changed after it had ended")
        for job_id, job in self._jobs.items():
            if job["state"] == "succeeded" and (
                job["result"] != str(job["run"]) or (job_id, job["run"] + 1) in self._begins
            ):
                self._violation("doubly recorded", f"job {job_id} has the result of a run that had lost it")
        for entry in self._read("result"):
            if (job := self._jobs.get(entry.subject)) and [job["result"]] != entry.details:
                self._violation("doubly recorded", f"a caller was given another result of job {entry.subject}")

    def _check_steps(self, rows):
        recorded = {}
        for job_id, name, result in rows:
            value = json.loads(result or "null")
            recorded[job_id, name] = value.get("token") if isinstance(value, dict) else value
        for entry in self._read("saw"):
            name, token = entry.details
            if (stored := recorded.get((entry.subject, name))) != token:
                kind = "lost" if stored is None else "doubly recorded"
                self._violation(kind, f"step {name} of job {entry.subject} returned {token}, and has {stored}")
        for entry in self._read("call"):
            name, token = entry.details
            if token > (recorded.get((entry.subject, name)) or token):
                self._violation("step ran again", f"step {name} of job {entry.subject}, after it was recorded")

    def _check_money(self, balances):
        expected, cancelled = Counter(), self._subjects("cancelled")
        for entry in self._read("transfer"):
            if entry.subject not in cancelled:
                source, target, amount = map(int, entry.details)
                expected[source] -= amount
                expected[target] += amount
        for account, balance in balances.items():
            if balance != expected[account]:
                self._violation("money", f"account {account} has {balance}, not {expected[account]}")

    def _check_events(self):
        received = {entry.subject: entry.details for entry in self._read("woken")}
        for entry in self._read("published"):
            if received.get(entry.subject) != entry.details:
                self._violation("missed event", f"job {entry.subject} got {received.get(entry.subject)}")

    def _check_messages(self, in_doubt):
        for kind, detail in conversations.violations(self._read, {message for [message] in in_doubt}):
            self._violation(kind, detail)

    def _check_children(self):
        results = defaultdict(list)
        for child in self._named("child"):
            results[child["parent_id"]].append(child["result"])
        for entry in self._read("children"):
            stored = results[entry.subject]
            if len(stored) != CHILDREN or Counter(stored) != Counter(entry.details):
                kind = "lost" if len(stored) < CHILDREN else "doubly recorded"
                self._violation(kind, f"job {entry.subject} saw children {entry.details}, and has {stored}")

    def _check_streams(self):
        narrated = self._by_run("narrated")
        for entry in self._read("listened"):
            job = self._jobs.get(entry.subject)
            last_run = narrated.get((entry.subject, job["run"])) if job and job["state"] == "succeeded" else None
            if last_run and (fault := fault_in(entry.details, json.loads(last_run.details[1]))):
                self._violation("stream", f"the reader of job {entry.subject}: {fault}")

    def _spans(self, jobs):
        """The start and end of each job's final run. Earlier runs were fenced, and no longer count against a limit."""
        runs = [(job["id"], job["run"]) for job in jobs if job["state"] == "succeeded"]
        return [(self._begins[run].at, self._ends[run].at) for run in runs if run in self._ends]

    def _check_limits(self):
        if (peak := _most_at_once(self._spans(self._named("limited")))) > CONCURRENCY:
            self._violation("limit", f"{peak} ran at once under a concurrency of {CONCURRENCY}")
        # A later run overwrites the time of the first start.
        starts = [self._steady_start(job) for job in self._named("rated") if job["run"] == 1]
        if (peak := _most_at_once([(at, at + RATE.per) for at in starts])) > RATE.count:
            self._violation("limit", f"{peak} started in one window under a rate of {RATE.count}")
        groups = defaultdict(list)
        for entry in self._read("grouped"):
            groups[entry.subject] += filter(None, [self._jobs.get(entry.details[0])])
        for group, jobs in groups.items():
            if any(earlier[1] > later[0] for earlier, later in pairwise(self._spans(jobs))):
                self._violation("limit", f"group {group} ran out of order, or two at once")

    def _check_turns(self):
        if (peak := _most_at_once(self._spans(self._named("fair")))) > CONCURRENCY:
            self._violation("limit", f"{peak} fair jobs ran at once under a concurrency of {CONCURRENCY}")
        for entry in self._read("tenants"):
            jobs = [self._jobs.get(job_id) for job_id in entry.details]
            starts = [self._steady_start(job) if job and job["run"] == 1 else None for job in jobs]
            if None in starts[FLOOD:]:  # a later run overwrites the time of the first start
                continue
            ahead = sum(at is not None and at < min(starts[FLOOD:]) for at in starts[:FLOOD])
            if ahead > 2 * CONCURRENCY:  # its own turn, give or take one claim
                self._violation("fairness", f"{ahead} jobs of one group started before job {jobs[-2]['id']} of another")

    def _steady_start(self, job):
        """When it was claimed, had the clock not been stepped. The handler's own note tells which step applied."""
        offsets = [0, *(float(entry.subject) for entry in self._read("clock"))]
        if (begin := self._begins.get((job["id"], job["run"]))) is None:
            return job["started_at"]
        noted = begin.at + time.time() - time.monotonic()
        return max((at for offset in offsets if (at := job["started_at"] - offset) < noted + 0.1), default=noted)

    async def _check_shared_limits(self, connection):
        spent = self._read("spent")
        for problem in shared_limits.overspent_windows(spent):
            self._violation("limit", problem)
        for problem in shared_limits.overtaken_steps(spent, self._jobs, self._begins, self._ends):
            self._violation("starved", problem)
        steps = await connection.fetch("SELECT job_id::text, name, result FROM all_steps WHERE name = 'hold'")
        for limit, spans in shared_limits.occupied_spans(self._read("occupied"), steps).items():
            if (peak := _most_at_once(spans)) > limit.concurrency:
                self._violation("limit", f"{peak} steps ran at once under {limit!r}")
        for [what] in await connection.fetch(shared_limits.LEFTOVERS):
            self._violation("leak", f"{what} was left of a limit after all jobs had ended")

    def _check_recurrence(self):
        ticks = {entry.subject: entry.details for entry in self._read("tick")}
        for column in zip(*ticks.values(), strict=True):
            if len(set(column)) < len(column):
                self._violation("doubly recorded", "two occurrences have the same number or time")
        if _most_at_once(self._spans(self._named("tick"))) > 1:
            self._violation("recurrence", "two occurrences ran at once")

    def _measure_takeovers(self):
        """For jobs with no limit that moved to another process: the time from death to restart, and any overlap."""
        deaths = {int(entry.subject): entry.at for entry in (*self._read("killed"), *self._read("cut"))}
        pauses = defaultdict(list)
        for entry in self._read("paused"):
            pauses[int(entry.subject)].append((float(entry.details[0]), entry.at))
        for job in (*self._named("slow"), *self._named("held")):
            for number in range(1, job["run"]):
                first, second = (self._begins.get((job["id"], n)) for n in (number, number + 1))
                if first is None or second is None or first.pid == second.pid:
                    continue
                if any(since < second.at and until > first.at for since, until in pauses[second.pid]):
                    continue  # it was claimed in time, by a node that was then stopped
                stops = [since for since, until in pauses[first.pid] if since < second.at and until > first.at]
                # The last fault counts: a node that wakes from a short stop keeps its jobs, and may then be killed.
                if died := max((at for at in (*stops, deaths.get(first.pid, 0)) if at < second.at), default=0):
                    name = "seconds until a dead node's job restarts"
                    self._report.worst(name, second.at - died, at_most=self._restart_within)
                # A stopped process cannot cancel its handlers, nor know that a claim it reads on waking is stale.
                end = self._ends.get((job["id"], number))
                if end and not any(since < end.at and until > first.at - 1 for since, until in pauses[first.pid]):
                    self._report.worst("seconds that two runs of a job overlap", max(end.at - second.at, 0), at_most=0)


def _most_at_once(spans):
    changes = sorted(change for begin, end in spans for change in ((begin, 1), (end, -1)))
    return max(accumulate(step for _, step in changes), default=0)
