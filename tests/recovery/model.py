"""Orders that go wrong, an operator who mends them, and what must hold throughout."""

import asyncio
import random
import re
from contextlib import asynccontextmanager, suppress
from unittest import mock

import asyncpg

from bikesched import Bikesched, JobCancelled, JobFailed, Retry, RetryRefused
from tests.recovery.handler import FIRST_CARD, ROUNDS, Run
from tests.recovery.programs import deployed, generate
from tests.recovery.provider import Provider
from tests.support.waiting import until

RETRY = Retry(attempts=3, delay=0.01, factor=1, jitter=0)
MOST_ROUNDS = 12
NAMES_A_CHILD = re.compile(r"(call|spawn|map)\d+'")
# Recovery finds the job on a node that does not exist, and the fence refuses what the old run still writes.
CRASH = "UPDATE bikesched_jobs SET node_id = gen_random_uuid() WHERE id = $1 AND node_id IS NOT NULL"
AWAITING_RESOLVING = """
    SELECT id FROM bikesched_jobs
    WHERE reference = $1 AND parent_id IS NOT NULL AND state = 'compensation_failed' AND ending IS NULL"""
AGE = """
    WITH events AS (
        UPDATE bikesched_events SET published_at = published_at - $2::interval, taken_at = taken_at - $2::interval
        WHERE reference = $1)
    UPDATE bikesched_jobs SET created_at = created_at - $2::interval, ended_at = ended_at - $2::interval
    WHERE reference = $1"""


class Order:
    """One seed: a job with its children, its account at the provider, and the operator who looks after it."""

    def __init__(self, seed, node, pool):
        self.seed = seed
        self._chance = chance = random.Random(seed)
        self.provider = Provider(random.Random(seed))
        self._node = node
        self._pool = pool
        self._programs = [generate(chance)]
        self._calls = 0
        self._cancel_at = chance.randint(1, 6) if chance.random() < 0.35 else None
        self._deploy_at = chance.randint(1, 6) if chance.random() < 0.35 else None
        self._mend_at = chance.randint(0, 2)
        self._change = None  # what a deploy did without `patched`
        self._may_be_late = False
        self._aged = False
        self._paid_in = []  # the items that the first job has tried to pay, in order
        self._attempts = {}  # by step of the first job: its latest key
        self.withheld = []
        self._tasks = []

    def program_at(self, place):
        return self._programs[place]

    def place_of(self, program):
        if program not in self._programs[1:]:
            self._programs.append(program)
        return self._programs.index(program, 1)

    def count_call(self):
        self._calls += 1
        if self._calls == self._cancel_at:
            self._tasks.append(asyncio.create_task(self._cancel_soon()))
        if self._calls == self._deploy_at:
            self._programs[0], change, patched = deployed(self._programs[0], self._chance)
            self._change = None if patched else change
            self.provider.log.append(f"DEPLOY {change}, patched={patched}")

    def note_attempt(self, job, step, scope_of):
        if not job.payload["ancestors"]:
            self._attempts[step.name] = step.key
            self._paid_in.append(scope_of)

    def note_receipt(self, prefix):
        """A receipt for a round of a loop is late if a later round has been paid."""
        self.provider.log.append(f"receipt {prefix}")
        loop, _, number = prefix.rstrip(".").rpartition(".")
        later = tuple(f"{loop}.{n}." for n in range(int(number) + 1, 10)) if loop else ()
        if not self._may_be_late and any(item.startswith(later) for item in self._paid_in):
            self.provider.faults.append(f"did belatedly what lay behind it: the receipt of {prefix}")

    def confirm(self, payment_id, withhold):
        if withhold:
            self.withheld.append(payment_id)
        else:
            self._tasks.append(asyncio.create_task(self._publish("confirmed", payment_id)))

    def _publish(self, event, key):
        return self._node.publish(event, key, key, reference=self.seed)

    async def crash(self, job_id):
        await asyncio.shield(self._pool.execute(CRASH, job_id))

    async def play(self):
        """Returns the faults."""
        approvals = repr(self._programs[0]).count("kind='approval'") * ROUNDS**2
        await asyncio.gather(*(self._publish("approved", self.seed) for _ in range(approvals)))
        payload = {"program": 0, "prefix": "", "latest": None, "ancestors": []}
        self._handle = await self._node.schedule("order", payload, reference=self.seed)
        try:
            await self._look_after()
        except Exception as error:
            self.provider.faults.append(f"broke down: {error!r}")
        await asyncio.gather(*self._tasks)
        if self.provider.faults:
            steps = (await self._handle.info()).steps
            self.provider.log.append("STEPS " + ", ".join(f"{step.name}: {step.state}" for step in steps))
        return self.provider.faults

    async def _look_after(self):
        faults = self.provider.faults
        for number in range(MOST_ROUNDS):
            try:
                state, info = await until(self._at_rest, 60)
            except AssertionError:
                return faults.append("neither ended nor said why not")
            self.provider.log.append(f"IT IS {state}: {info.error}")
            standing = [payment.item for payment in self.provider.standing() if payment.refundable]
            if state in ("failed", "cancelled") and standing:
                faults.append(f"left standing: {standing}")
            both = [item for item in standing if item + FIRST_CARD in standing]
            if state == "succeeded" and both and True not in self.provider.may_pay_twice:
                faults.append(f"paid with both cards: {both}")
            if state == "held" and self._change is None:
                faults.append("held, though unchanged or patched")
            if faults or (state == "succeeded" and (number > 3 or self._chance.random() < 0.7)):
                return None
            if number >= self._mend_at:
                await self._mend()
            await self._act(state, info)
        # A removed step cannot be undone by the code that lacks it, and the job says so.
        return None if self._change else faults.append("never succeeded, though nothing was wrong any more")

    async def _at_rest(self):
        with suppress(TimeoutError, JobFailed, JobCancelled):
            await self._handle.result(1)
        detail = await self._node.admin.job(self._handle.id, values=False)
        if "diverged" in detail.obstacles:
            self.provider.log.append(detail.divergence)
            return "held", detail.info
        if not detail.info.state.ended:
            await self._retry_children_that_hold_it_up()
        return detail.info.state.ended and (detail.info.state, detail.info)

    async def _retry_children_that_hold_it_up(self):
        for child in await self._pool.fetch(AWAITING_RESOLVING, str(self.seed)):
            self.provider.log.append(f"RETRY the child {str(child['id'])[-6:]}")
            await self._mend()
            await self._node.job(child["id"]).retry()

    async def _mend(self):
        self.provider.mended = True
        while self.withheld:
            await self._publish("confirmed", self.withheld.pop())

    async def _act(self, state, info):
        chance = self._chance
        if state == "held":
            if chance.random() < 0.5:
                self.provider.log.append("CANCEL")
                await self._handle.cancel()
                return await until(self._has_ended, 60)
            self._ask_for("ACCEPT CHANGES", {True, False} if self._change == "rename" else set())
            return await self._node.admin.accept_changes(id=self._handle.id)
        if state == "failed" and not self._aged and chance.random() < 0.3:
            await self._let_eight_days_pass()
        steps = [step for step in info.steps if step.name in self._attempts]
        failed = [step for step in steps if step.state != "succeeded"]
        with suppress(RetryRefused):  # a refusal changes nothing, and the next round tries something else
            if steps and (state == "succeeded" or chance.random() < 0.1):
                self._ask_for(f"FROM STEP {(name := chance.choice(steps).name)}", {False})
                return await self._handle.retry(from_step=name)
            if failed and chance.random() < 0.25:
                return await self._resolve(chance.choice(failed).name)
            if chance.random() < 0.1:
                self._ask_for("RETRY WITH NEW KEYS", {False})
                return await self._handle.retry(new_keys=True)
        return await self._retry()

    async def _retry(self):
        self._ask_for("RETRY", set())
        try:
            await self._handle.retry()
        except RetryRefused as refusal:
            await self._retry_after(refusal, self._chance.choice(["keep", "redo"]))

    async def _retry_after(self, refusal, later):
        self._ask_for(f"RETRY later={later} after: {refusal}", {False} if later == "redo" else set())
        if later == "keep" and NAMES_A_CHILD.search(str(refusal)):  # a kept child has its old payload and result
            self.provider.may_use_refunded |= {key for key, paid in self.provider.payments.items() if not paid.stands}
        try:
            await self._handle.retry(later=later)
        except RetryRefused as again:
            if later == "redo" or "left work done. Pass later='redo'" not in str(again):
                raise
            await self._retry_after(again, "redo")  # children that were undone in part cannot be kept

    async def _resolve(self, name):
        """The operator looks the step's key up at the provider, and tells the truth."""
        payment = self.provider.payments.get(self._attempts[name])
        self._ask_for(f"RESOLVE {name} as {payment}", set())
        if payment and payment.stands:
            await self._handle.resolve(name, payment.id)
        else:
            await self._handle.resolve(name, no_effect=True)

    def _ask_for(self, action, paying_twice):
        self.provider.log.append(action)
        self.provider.may_pay_twice |= paying_twice
        self._may_be_late = True

    async def _has_ended(self):
        return (await self._handle.info()).state.ended

    async def _let_eight_days_pass(self):
        self._aged = True
        self.provider.log.append("EIGHT DAYS PASS")
        await self._pool.execute(AGE.replace("$2::interval", "interval '8 days'"), str(self.seed))
        await self._node._node().delete_expired()

    async def _cancel_soon(self):
        await asyncio.sleep(self._chance.choice([0, 0.02, 0.1]))
        self.provider.log.append(f"CANCEL: {await self._handle.cancel()}")


@asynccontextmanager
async def world(dsn):
    """Gives `play(seeds)`, which runs those orders side by side on two nodes, and returns the ones with faults."""
    orders = {}
    nodes = [Bikesched(dsn, slots=slots, shutdown_timeout=0) for slots in (50, 10)]
    for node in nodes:

        @node.handler("order", retry=RETRY)
        async def order(job):
            return await Run(job, orders[int(job.reference)]).main()

    async def play(seeds):
        orders.update({seed: Order(seed, nodes[0], pool) for seed in seeds})
        await asyncio.gather(*(orders[seed].play() for seed in seeds))
        return [order for order in map(orders.get, seeds) if order.provider.faults]

    with mock.patch("bikesched._node.services.recovery.INTERVAL", 0.1):
        async with nodes[0], nodes[1], asyncpg.create_pool(dsn, min_size=1, max_size=2) as pool:
            yield play


def story(order):
    return "\n    ".join([f"seed {order.seed}: {'; '.join(order.provider.faults)}", *order.provider.log])
