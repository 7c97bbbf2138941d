"""One handler that runs any generated program against its order's provider."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial

from bikesched import JobCancelled, JobFailed, PermanentError, StepFailed, WaitTimeout, current_step
from tests.steps.helpers import SIDE_BY_SIDE

CAUGHT = (StepFailed, WaitTimeout, JobFailed, JobCancelled)
SHORT, LONG = 0.2, 20  # timeouts: for what is meant to time out, and for what a loaded machine must not make time out
ROUNDS = 3
FIRST_CARD = " by card A"


@dataclass
class Scope:
    """`prefix` makes names unique in loops, and `latest` is the id of the payment that a later step will use."""

    prefix: str
    latest: str | None


class Run:
    """One run of one job. It keeps the program that it began with, as a process keeps its code through a deploy."""

    def __init__(self, job, order):
        self._job = job
        self._order = order
        self._provider = order.provider
        self._jobs = [*job.payload["ancestors"], str(job.id)]
        self._crashed = False

    async def main(self):
        payload = self._job.payload
        scope = Scope(payload["prefix"], payload["latest"])
        await self._block(self._order.program_at(payload["program"]), scope)
        return {"job": str(self._job.id), "latest": scope.latest}

    async def _block(self, program, scope):
        for instruction in program:
            await self._perform(instruction, scope)

    async def _perform(self, it, scope):
        job, name = self._job, scope.prefix + it.name
        match it.kind:
            case "charge":
                scope.latest = await self._charge(it, scope, name)
                if it.variant == 1:
                    timeout = SHORT if scope.latest in self._order.withheld else LONG
                    paid = await job.wait_for_event(f"{name} confirmed", "confirmed", scope.latest, timeout=timeout)
                    if paid != scope.latest:
                        self._provider.faults.append(f"used an undone result: the confirmation of {name}")
            case "fee" if "reset" in it.troubles and job.payload["ancestors"]:
                pass  # a child whose step only raised by itself counts as having done nothing, and may be replaced
            case "fee":
                await job.step(name, self._pay, it, scope.prefix + it.item, False, timeout=self._timeout(it))
            case "either":
                await self._either(it, scope, name)
            case "ship" if scope.latest:
                await job.step(name, self._use, scope.latest)
            case "receipt":
                await job.step(name, self._receipt, scope.prefix)
            case "sleep":
                await job.sleep(name, 0.05)
            case "approval" if not job.payload["ancestors"]:
                await job.wait_for_event(name, "approved", job.reference, timeout=SHORT)
            case "bug":
                await job.step(name, self._bug)
            case "catch":
                try:
                    await self._block(it.parts[0], scope)
                except* CAUGHT:
                    await self._block(it.parts[1], scope)
            case "finally":
                try:
                    await self._block(it.parts[0], scope)
                finally:
                    await self._block(it.parts[1], scope)
            case "loop":
                for number in range(ROUNDS):
                    await self._block(it.parts[0], replace(scope, prefix=f"{name}.{number}."))
                    await job.sleep(f"{name}.{number}.pause", 0.05)
            case "branches":
                # Not plain gather, whose other branches go on after a failure that the handler catches.
                together = SIDE_BY_SIDE[1 + it.variant % 2]
                await together(*(partial(self._block, part, replace(scope)) for part in it.parts))
            case "patched":
                await self._block(it.parts[0 if await job.patched(it.name) else 1], scope)
            case "call":
                result = await job.call(name, "order", self._child(it.parts[0], scope), compensate=self._refund_job)
                scope.latest = result["latest"]
            case "spawn":
                child = await job.spawn(name, "order", self._child(it.parts[0], scope), compensate=self._refund_job)
                await job.sleep(f"{name} meanwhile", 0.05)
                await child.result()
            case "map":
                payloads = [self._child(part, scope) for part in it.parts]
                await job.map(name, "order", payloads, parallelism=it.variant or None, compensate=self._refund_job)

    async def _charge(self, it, scope, name):
        # A call that has its effect and then raises by itself is undone only by abort=.
        abort = {"abort": self._refund} if it.variant == 2 or "reset" in it.troubles else {}
        arguments = it, scope.prefix + it.item, True
        return await self._job.step(
            name, self._pay, *arguments, compensate=self._refund, timeout=self._timeout(it), **abort
        )

    async def _either(self, it, scope, name):
        item, undo = scope.prefix + it.item, self._refund if it.variant else None
        first, first_item, options = replace(it, troubles=("decline",)), item, {}
        if undo and it.troubles != ("ok",):  # card A is charged and does not say so, and stands until the job ends
            first = replace(it, troubles=it.troubles if "hang" in it.troubles else ("hang", "down", "down", "ok"))
            first_item = item + FIRST_CARD
            options = {"timeout": self._timeout(first), "abort": undo if it.variant == 2 else None}
        try:
            await self._job.step(f"{name} card A", self._pay, first, first_item, bool(undo), compensate=undo, **options)
        except StepFailed:
            accepted = replace(it, troubles=("ok",))
            await self._job.step(f"{name} card B", self._pay, accepted, item, bool(undo), compensate=undo)

    def _timeout(self, it):
        return SHORT if {"hang", "crash"} & set(it.troubles) and not self._provider.mended else LONG

    def _child(self, program, scope):
        place = self._order.place_of(program)
        return {"program": place, "prefix": scope.prefix, "latest": scope.latest, "ancestors": self._jobs}

    async def _pay(self, it, item, refundable) -> str:
        await self._call()
        step = current_step()
        self._order.note_attempt(self._job, step, scope_of=item)
        trouble = await self._provider.pay(step.key, item, self._jobs, refundable, step.name, it.troubles)
        self._order.confirm(step.key, withhold=trouble == "slow")
        if trouble == "crash":
            self._crashed = True
            await self._order.crash(self._job.id)
            trouble = "hang" if it.kind != "either" else "ok"
        return await self._provider.answer(step.key, trouble)

    async def _use(self, payment_id) -> None:
        await self._call()
        self._provider.use(payment_id, current_step().name)

    async def _receipt(self, prefix) -> None:
        await self._call()
        self._order.note_receipt(prefix)

    async def _bug(self) -> None:
        if not self._provider.mended:
            raise PermanentError("a bug")

    async def _refund(self, key) -> None:
        self._provider.refund(key)

    async def _refund_job(self, result) -> None:
        self._provider.refund_job(result["job"])

    async def _call(self):
        """A run whose process has died makes no more calls."""
        if self._crashed:
            raise asyncio.CancelledError
        self._order.count_call()
