"""The outside world: a payment provider that honours idempotency keys. Its ledger is what the model is judged by."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from bikesched import PermanentError


@dataclass
class Payment:
    id: str
    item: str  # what is paid for. Two payments that stand for one item are a double charge
    jobs: list[str]  # the job that paid, and its ancestors
    refundable: bool
    stands: bool = True


class Provider:
    """One order's account. Until it is `mended`, each item's calls go wrong as that item's `troubles` say.

    Attributes:
        may_pay_twice: The kinds of payment, by `refundable`, that an operator has asked to be made again.
        may_use_refunded: The refunded payments that an operator has let a child go on with.
    """

    def __init__(self, chance):
        self.payments = {}  # by idempotency key
        self.faults = []
        self.log = []
        self.mended = False
        self.may_pay_twice = set()
        self.may_use_refunded = set()
        self._chance = chance
        self._calls = Counter()

    def standing(self):
        return [payment for payment in self.payments.values() if payment.stands]

    async def pay(self, key, item, jobs, refundable, name, troubles):
        trouble = self._next_trouble(name, troubles)
        self.log.append(f"pay {name} under {key[:6]}: {trouble}")
        if trouble == "down":
            raise OSError("503")
        if key not in self.payments:
            if trouble == "decline":
                raise PermanentError("402")
            if refundable not in self.may_pay_twice and any(payment.item == item for payment in self.standing()):
                self.faults.append(f"paid twice: {item}")
            self.payments[key] = Payment(key, item, jobs, refundable)
        return trouble

    async def answer(self, key, trouble):
        if trouble == "reset":
            raise ConnectionResetError
        await asyncio.sleep({"hang": 3600, "slow": 0.05}.get(trouble, 0))
        return key

    def use(self, payment_id, name):
        self.log.append(f"use {payment_id[:6]} in {name}")
        if not self.payments[payment_id].stands and payment_id not in self.may_use_refunded:
            self.faults.append(f"used an undone result: {name}")

    def refund(self, key):
        """A payment's id is its key, so this also voids a payment that may or may not exist."""
        self._sometimes_down()
        self.log.append(f"refund {key[:6]}")
        if key in self.payments:
            self.payments[key].stands = False

    def refund_job(self, job_id):
        self._sometimes_down()
        self.log.append(f"refund the job {job_id[-6:]}")
        for payment in self.payments.values():
            payment.stands &= job_id not in payment.jobs

    def _next_trouble(self, name, troubles):
        self._calls[name] += 1
        return "ok" if self.mended else troubles[min(self._calls[name], len(troubles)) - 1]

    def _sometimes_down(self):
        if not self.mended and self._chance.random() < 0.2:
            raise OSError("503")
