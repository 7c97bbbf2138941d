"""`Limit` on steps, by the harness's clock."""

import asyncio
import pickle
import threading
from datetime import UTC, datetime

import pytest

from bikesched import (
    Bikesched,
    DatabaseUnavailable,
    InvalidArgument,
    JobFailed,
    Limit,
    Rate,
    Retry,
    WrongType,
    current_step,
)
from bikesched._model import shared_limits
from bikesched._model.shared_limits import needs_of
from bikesched._run.permit import Permit
from bikesched._run.steps import admission
from bikesched._store.session import Session
from tests.limits.support import results
from tests.stress.job_kinds import open_snapshot
from tests.support.nodes import ONCE, node_of, reaches
from tests.support.waiting import until

START = datetime(2031, 1, 1, tzinfo=UTC)
TOKENS = Limit("tokens", rate=Rate(100, per=60))
SINGLE = Limit("single", concurrency=1)
OTHER = Limit("other", concurrency=1)
TABLES = "limit_holders", "limit_lines", "limit_line_budgets", "limit_queue", "limit_promises"


class Calls(list):
    """The handler "call" has one step, which notes its label and the minute, and then does what the test says."""

    def __init__(self, app, db):
        self.app, self.db, self.harness = app, db, None
        self.steps = {}

    def declare(self, name="call", **options):
        @self.app.handler(name, **options)
        async def call(job):
            limits, then, step_options = self.steps[job.payload]
            await job.step("ask", self._ask, job.payload, then, limits=limits, **step_options)

    async def _ask(self, label, then) -> None:
        self.append((label, int((await self.harness.now() - START).total_seconds() // 60)))
        if then is not None and (awaitable := then()) is not None:
            await awaitable

    async def make(self, label, limits, then=None, name="call", step=None, **options):
        """Returns when the job has come to its step."""
        self.steps[label] = limits, then, step or {}
        handle = await self.app.schedule(name, label, **options)

        async def arrived():
            return label in self.labels or (await handle.info()).state not in ("scheduled", "running")

        await until(arrived)
        return handle

    @property
    def labels(self):
        return [label for label, _ in self]

    async def leftovers(self):
        return {table: rows for table in TABLES if (rows := await self.db.fetch(f"TABLE bikesched_{table}"))}


@pytest.fixture
async def calls(dsn, db, bikesched_harness):
    app = Bikesched(poll_interval=3600)
    calls = Calls(app, db)
    calls.declare()
    calls.declare("fair", fair=True)
    calls.harness = await bikesched_harness(app, dsn=dsn, start_at=START)
    return calls


async def test_a_costly_step_is_served_in_order_and_its_job_is_released_meanwhile(calls):
    for label, cost in {"a": 60, "costly": 100, "b": 1, "c": 99, "d": 0.5}.items():
        last = await calls.make(label, {TOKENS: cost})
    assert (await last.info()).state == "waiting"
    await calls.harness.advance(200)
    assert sorted(calls) == [("a", 0), ("b", 2), ("c", 2), ("costly", 1), ("d", 3)]
    assert await calls.leftovers() == {}


async def test_a_woken_step_goes_before_the_backlog_that_was_scheduled_with_it(make_node):
    node, order, quick = make_node(slots=1), [], Limit("quick", rate=Rate(1, per=0.5))

    @node.handler("job")
    async def work(job):
        await (job.step("call", int, limits=quick) if job.payload < 2 else asyncio.sleep(0.06))
        order.append(job.payload)

    await node.start()
    handles = await node.schedule_many(work, range(200))
    await handles[1].result(30)
    assert len(order) < 150


async def test_each_key_has_its_own_budget_and_every_attempt_counts(calls):
    def fail_once():
        if current_step().attempt == 1:
            raise ConnectionError

    flaky = await calls.make("flaky", {TOKENS.of(1): 100}, fail_once)
    await calls.make("two", {TOKENS.of(2): 100})
    await calls.make("shared", {TOKENS: 100})
    await calls.make("one", {TOKENS.of("2"): 1})
    await calls.harness.advance(70)
    assert sorted(calls) == [("flaky", 0), ("flaky", 1), ("one", 1), ("shared", 0), ("two", 0)]
    assert [(each.attempt, each.state) for each in await calls.app.admin.attempts(flaky.id)] == [
        (1, "failed"),
        (2, "succeeded"),
    ]


async def test_the_real_cost_replaces_the_estimate_and_may_overdraw(calls):
    def spend_from_threads():
        step = current_step()
        threads = [threading.Thread(target=step.spend, args=(TOKENS, 30)) for _ in range(5)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    await (await calls.make("cheap", {TOKENS: 100}, lambda: current_step().spend(TOKENS, 10))).result()
    await calls.harness.advance(30)
    await (await calls.make("dear", {TOKENS: 90}, spend_from_threads)).result()
    await calls.make("free", {TOKENS: 0})
    await calls.harness.advance(45)  # the refunded entry has left the window, and 150 are still in it
    assert calls.labels == ["cheap", "dear"]
    await calls.harness.advance(16)
    assert calls.labels == ["cheap", "dear", "free"]


async def test_a_step_takes_all_or_none_and_holds_others_up_only_where_room_is_lacking(calls):
    done = asyncio.Event()
    await calls.make("holder", SINGLE.of("a"), done.wait)
    both = await calls.make("both", {TOKENS: 100, SINGLE.of("a"): 1})
    await calls.make("passing", {TOKENS: 50, SINGLE.of("b"): 1})
    done.set()
    await calls.harness.settle()
    await calls.make("behind", {TOKENS: 1})  # it would fit, but the tokens now lack room for the step before it
    await calls.make("place", SINGLE.of("a"))
    await calls.harness.advance(130)
    await both.result()
    assert calls == [("holder", 0), ("passing", 0), ("place", 0), ("both", 1), ("behind", 2)]


async def test_a_step_that_wants_two_busy_limits_gets_both(node):
    order = []

    async def brief() -> None:
        await asyncio.sleep(0.01)

    @node.handler("hog")
    async def hog(job):
        for n in range(20_000):
            await job.step(str(n), brief, limits=[SINGLE, OTHER][job.payload % 2])
            order.append(job.payload)

    @node.handler("both")
    async def both(job):
        await job.step("both", brief, limits=[SINGLE, OTHER][:: job.payload])

    hogs = await node.schedule_many(hog, range(4))
    await until(lambda: len(set(order)) == 4)
    await results(await node.schedule_many(both, [1, -1, 1, -1]))
    assert not any([(await hog.info()).state.ended for hog in hogs])


@pytest.mark.parametrize("fate", ["cancelled", "deleted", "paused"])
async def test_a_step_whose_job_cannot_run_holds_nobody_up(calls, fate):
    await calls.make("first", {TOKENS: 50})
    costly = await calls.make("costly", {TOKENS: 100}, queue="side")
    await calls.make("cheap", {TOKENS: 1})
    if fate == "cancelled":
        await costly.cancel()
    elif fate == "deleted":
        await calls.db.execute("DELETE FROM bikesched_jobs WHERE id = $1", costly.id)
    else:
        await calls.app.queue("side").pause()
    await until(lambda: "cheap" in calls.labels)
    await calls.harness.settle()
    assert await calls.leftovers() == {}
    if fate == "deleted":
        return
    await (costly.retry() if fate == "cancelled" else calls.app.queue("side").resume())
    await calls.harness.advance(61)
    assert calls == [("first", 0), ("cheap", 0), ("costly", 1)]


async def test_the_groups_of_a_fair_handler_take_turns_with_each_other_and_with_other_names(calls):
    await calls.make("first", {TOKENS: 100})
    for label in ("a1", "a2", "a3", "x1", "x2", "b1", "b2"):
        await calls.make(label, {TOKENS: 100}, name="call" if "x" in label else "fair", group=label[0])
    await calls.harness.advance(500)
    assert calls.labels == ["first", "a1", "x1", "b1", "a2", "x2", "b2", "a3"]


async def test_the_branches_of_one_job_share_places_by_their_costs(node):
    memory, used, peaks = Limit("memory", concurrency=4), [], []

    async def use(size) -> None:
        used.append(size)
        peaks.append(sum(used))
        await asyncio.sleep(0.03)
        used.remove(size)

    @node.handler("job")
    async def spread(job):
        await asyncio.gather(
            *(job.step(str(n), use, size, limits={memory: size}) for n, size in enumerate([3, 1, 4, 2, 2]))
        )

    await (await node.schedule(spread)).result(30)
    assert (len(peaks), max(peaks)) == (5, 4)


async def test_a_timeout_starts_with_the_attempt_and_an_abandoned_thread_keeps_its_place(node):
    go, started = threading.Event(), []

    def block(label) -> None:
        started.append(label)
        go.wait(30)

    @node.handler("job")
    async def blocking(job):
        await job.step("block", block, job.payload, limits=SINGLE, timeout=0.1 + job.payload, retry=ONCE)

    with pytest.raises(JobFailed, match="timeout"):
        await (await node.schedule(blocking, 0)).result(30)
    await reaches(second := await node.schedule(blocking, 1), "waiting")
    assert started == [0]
    go.set()
    await second.result(30)


async def test_a_cancelled_step_frees_its_place_and_unwinding_takes_one_only_to_repeat_the_call(calls):
    undone = []

    async def hang_once():
        if current_step().attempt == 1:
            await asyncio.sleep(3600)

    step = {"compensate": undone.append, "timeout": 0.5, "retry": ONCE}
    unknown = await calls.make("unknown", {TOKENS: 100, SINGLE: 1}, hang_once, step=step)
    await calls.harness.settle()
    running = await calls.make("running", SINGLE, hang_once)
    await calls.make("next", SINGLE)
    await running.cancel()
    await calls.harness.advance(61)
    assert calls == [("unknown", 0), ("running", 0), ("next", 0), ("unknown", 1)]
    assert (undone, (await unknown.info()).state) == ([None], "failed")
    assert await calls.leftovers() == {}


async def test_a_transaction_waits_before_it_begins(calls):
    @calls.app.handler("book")
    async def book(job):
        async def pid(connection) -> int:
            return await connection.fetchval("SELECT 1")

        return sum([await job.transaction(name, pid, limits={TOKENS: 100}) for name in "ab"])

    await reaches(handle := await calls.app.schedule(book), "waiting")
    await calls.harness.advance(61)
    assert await handle.result() == 2


async def test_a_deploy_changes_a_limit_for_the_steps_that_wait(make_node):
    def deploy(count):
        shared_limits._declared.pop("changing", None)  # as in a new process
        node, limit = make_node(), Limit("changing", rate=Rate(count, per=3600))

        @node.handler("job")
        async def work(job):
            await job.step("one", int, limits={limit: job.payload})
            await job.wait_for_event("go", "go", "all")

        return node

    async with deploy(5) as old:
        done = await reaches(await old.schedule("job", 5), "waiting")
        waiting = await reaches(await old.schedule("job", 3), "waiting")
    async with deploy(8) as raised:
        await until(lambda: _has_step(raised, waiting.id, "go"))
    async with deploy(1) as lowered:  # steps that are done are not judged by it
        await lowered.publish("go", "all")
        await results([lowered.job(done.id), lowered.job(waiting.id)])


async def test_a_deploy_binds_older_nodes_before_the_limit_is_first_used(make_node):
    old, limit = make_node(), Limit("unused", rate=Rate(2, per=3600))

    @old.handler("job")
    async def work(job):
        await job.step("one", int, limits=limit)

    await old.start()
    del shared_limits._declared["unused"]  # as in a new process
    lowered = Limit("unused", rate=Rate(1, per=3600))
    async with make_node():
        await (await old.schedule(work)).result(30)
        await reaches(await old.schedule(work), "waiting")
        assert [(each.rate_count, each.used) for each in await old.admin.limits(name=lowered)] == [(1, 1)]


def _version(make_node, name, largest, kind="rate", handles=True):
    """A node that declares the limit as a process of its own would."""
    shared_limits._declared.pop(name, None)
    node = make_node()
    limit = Limit(name, **{kind: Rate(largest, per=3600) if kind == "rate" else largest})

    @node.handler("job" if handles else "other")
    async def work(job):
        return await job.step("one", lambda: current_step().attempt, limits={limit: job.payload})

    return node


@pytest.mark.parametrize("kind", ["rate", "concurrency"])
async def test_an_old_node_runs_a_step_that_only_the_raised_limit_allows(make_node, kind):
    async with _version(make_node, "raised", 5, kind) as old, _version(make_node, "raised", 8, kind, handles=False):
        assert await (await old.schedule("job", 7)).result(30) == 1
        with pytest.raises(JobFailed, match="a cost of 9 can never fit"):
            await (await old.schedule("job", 9)).result(30)


@pytest.mark.parametrize("mishap", ["the new node restarts", "an old node restarts"])
async def test_such_a_step_waits_for_a_new_node_while_the_old_limit_is_back_in_force(make_node, monkeypatch, mishap):
    monkeypatch.setattr(admission, "ASK_AGAIN_AFTER", 0.1)
    await (old := _version(make_node, "raised", 5)).start()
    await (new := _version(make_node, "raised", 8, handles=False)).start()
    await (new.stop() if mishap == "the new node restarts" else _version(make_node, "raised", 5).start())
    await reaches(handle := await old.schedule("job", 7), "waiting")
    async with _version(make_node, "raised", 8):
        assert await handle.result(30) == 1


@pytest.mark.parametrize(("old_kind", "new_kind"), [("rate", "concurrency"), ("concurrency", "rate")])
async def test_an_old_node_obeys_a_kind_of_bound_that_it_does_not_declare(make_node, monkeypatch, old_kind, new_kind):
    monkeypatch.delattr(Permit, "_renew")  # a fresh grant must not be given back and asked for again
    old, ends = _version(make_node, "changed", 100, old_kind), asyncio.Event()
    limit = Limit("changed", **{old_kind: Rate(100, per=3600) if old_kind == "rate" else 100})

    @old.handler("long")
    async def long(job):
        await job.step("one", ends.wait, limits={limit: 2})

    async with old, _version(make_node, "changed", 2, new_kind, handles=False):
        handles = await old.schedule_many(long, [1, 2])

        async def states():
            return sorted([(await handle.info()).state for handle in handles]) == ["running", "waiting"]

        await until(states)
        ends.set()
        await (results(handles) if new_kind == "concurrency" else asyncio.sleep(0))
        [use] = await old.admin.limits(name="changed")
        assert (use.used, use.running) == ((2, None) if new_kind == "rate" else (None, 0))


async def test_a_refund_reads_no_entries_of_other_budgets(producer, db):
    read = "SELECT pg_stat_get_xact_tuples_returned('bikesched_starts'::regclass)"
    await db.execute("""INSERT INTO bikesched_starts SELECT int4send(n), '2030-01-01', '2031-01-01', 5, 5
                        FROM generate_series(1, 50) n; SET enable_seqscan = off""")
    async with db.transaction():
        before = await db.fetchval(read)
        await db.execute("SELECT bikesched_refund_rate(int4send(7), '{2030-01-01}', '{2}')")
        assert await db.fetchval(read) == before
    assert await db.fetchval("SELECT total FROM bikesched_starts WHERE digest = int4send(7)") == 3


async def _has_step(node, job_id, name):
    return name in [step.name for step in (await node.job(job_id).info()).steps]


async def test_keys_leave_no_rows_behind(calls):
    await results([await calls.make(str(key), {TOKENS.of(key): 1, SINGLE.of(key): 1}) for key in range(3)])
    await node_of(calls.app).delete_expired()
    assert await calls.db.fetchval("SELECT count(*) FROM bikesched_budgets") == 3
    await calls.harness.advance(62)
    for _ in range(2):
        await node_of(calls.app).delete_expired()
    assert await calls.db.fetch("SELECT digest FROM bikesched_budgets UNION SELECT digest FROM bikesched_starts") == []


async def test_a_busy_node_serves_steps_from_a_reserve_and_gives_the_rest_back(node, db):
    roomy = Limit("roomy", rate=Rate(1_000_000, per=3600), concurrency=1000)

    async def cheaper() -> None:
        current_step().spend(roomy, 2)

    @node.handler("job")
    async def steps(job):
        for n in range(10):
            await job.step(str(n), cheaper, limits={roomy: 3})

    await results(await node.schedule_many(steps, range(200)))
    await until(lambda: db.fetchval("SELECT sum(count) = 4000 FROM bikesched_starts"))
    await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_limit_holders"))
    entries, total = await db.fetchrow("SELECT count(*), (array_agg(total ORDER BY at DESC))[1] FROM bikesched_starts")
    assert total == 4000 and entries < 1500


async def test_a_reserve_is_renewed_before_it_ends(node):
    limits, needs = node_of(node).context.limits, needs_of(Limit("renewed", rate=Rate(10**9, per=3600)))
    await until(lambda: [limits.take(needs) for _ in range(20)][-1])
    [first] = limits.take(needs)
    while not limits.coming(needs):
        assert limits.take(needs) == [first]
    await asyncio.wait(limits.coming(needs))
    await until(lambda: not first.open)
    assert limits.take(needs) not in (None, [first])


async def test_counting_places_skips_those_that_an_old_snapshot_keeps(producer, dsn, db):
    take = "INSERT INTO bikesched_limit_holders SELECT 'b', gen_random_uuid(), 1, $1 FROM generate_series(1, $2)"
    reads = "SELECT bikesched_index_reads('bikesched_limit_holders_budgets')"
    await db.execute("SET enable_seqscan = off; SET enable_bitmapscan = off")
    async with open_snapshot(dsn):
        for _ in range(60):
            await db.execute(take, 1, 10)
            await db.execute("DELETE FROM bikesched_limit_holders")
        await db.execute(take, 3, 1)
        assert await db.fetchval("SELECT bikesched_places_held('b')") == 3
        await db.execute(take, 4, 1)
        async with db.transaction():
            before = await db.fetchval(reads)
            assert await db.fetchval("SELECT bikesched_places_held('b')") == 7
            assert 2 <= await db.fetchval(reads) - before < 10


async def test_a_step_that_its_handler_cancels_leaves_the_line(calls):
    give_up = asyncio.Event()

    async def until_told() -> None:
        await give_up.wait()

    @calls.app.handler("race")
    async def race(job):
        costly = asyncio.create_task(job.step("costly", int, limits={TOKENS: 100}))
        await job.step("other", until_told)
        costly.cancel()
        await job.step("stay", asyncio.sleep, 3600)

    await calls.make("first", {TOKENS: 50})
    await calls.app.schedule(race)
    await until(calls.leftovers)
    await calls.make("cheap", {TOKENS: 1})
    give_up.set()
    await until(lambda: "cheap" in calls.labels)


async def test_an_entry_dated_in_the_future_stalls_a_rate_for_one_window_only(calls):
    await (await calls.make("first", {TOKENS: 100})).result()
    await calls.db.execute("UPDATE bikesched_starts SET at = at + interval '1 day'")
    await calls.make("second", {TOKENS: 1})
    await calls.harness.advance(61)
    assert calls == [("first", 0), ("second", 1)]


async def test_a_place_that_a_lost_statement_took_is_freed(make_node, db, monkeypatch):
    node, call, lost = make_node(node_timeout=2), Session.call, []

    async def lose_an_answer(session, function, *arguments):
        rows = await call(session, function, *arguments)
        if function == "use_limits" and not lost:
            lost.extend(await db.fetch("TABLE bikesched_limit_holders"))
            raise DatabaseUnavailable("no answer")
        return rows

    @node.handler("job")
    async def work(job):
        await job.step("one", int, limits=SINGLE)

    monkeypatch.setattr(Session, "call", lose_an_answer)
    await node.start()
    await (await node.schedule(work)).result(20)
    await db.execute(
        "INSERT INTO bikesched_limit_holders VALUES ($1, $2, $3, $4, $5)", *lost[0]
    )  # it arrives once more
    await (await node.schedule(work)).result(20)


async def test_a_bad_cost_fails_at_once(calls):
    for limits, then, message in [
        ({TOKENS: 101}, None, "a cost of 101 can never fit limit 'tokens'"),
        ({SINGLE.of("k"): 2}, None, "a cost of 2 can never fit limit 'single' of 'k'"),
        ({TOKENS: -1}, None, "the cost for limit 'tokens' must be from 0"),
        ({TOKENS: "1"}, None, "the cost for limit 'tokens' must be a number"),
        ("tokens", None, "limits must be a Limit"),
        (TOKENS, lambda: current_step().spend(TOKENS, float("nan")), "the cost for limit 'tokens' must be finite"),
        (SINGLE, lambda: current_step().spend(SINGLE, 1), "limit 'single' has no rate"),
    ]:
        handle = await calls.make(message, limits, then, step={"retry": Retry(delay=3600)})
        with pytest.raises(JobFailed, match=message):
            await handle.result(20)
        assert (message in calls.labels) == bool(then)
    assert await calls.leftovers() == {}


def test_a_limit_is_declared_one_way():
    assert Limit("tokens", rate=Rate(100, per=60.0)).of(7) == pickle.loads(pickle.dumps(TOKENS.of("7"))) != TOKENS
    with pytest.raises(InvalidArgument, match=r"limit 'tokens'.*Rate\(100, per=60\).*concurrency=1"):
        Limit("tokens", concurrency=1)
    for options in ({}, {"concurrency": 0}, {"rate": 5}):
        with pytest.raises(InvalidArgument, match="limit 'new'"):
            Limit("new", **options)
    with pytest.raises(WrongType, match="the key of limit 'tokens'"):
        TOKENS.of(None)
