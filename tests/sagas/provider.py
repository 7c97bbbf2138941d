"""A payment provider that honours idempotency keys. Tests judge by what stands in its ledger."""

import asyncio

import pytest

from bikesched import PermanentError, current_step


class Provider:
    """Each call takes the next behaviour from `script`, and works once that is used up."""

    def __init__(self):
        self.script = []
        self.keys = []
        self.charges = {}
        self.refunds = []
        self.hanging = asyncio.Event()

    @property
    def standing(self):
        assert len(set(self.refunds)) == len(self.refunds)
        return set(self.charges.values()) - set(self.refunds)

    async def charge(self, card="A") -> str:
        self.keys.append(key := current_step().key)
        behaviour = self.script.pop(0) if self.script else "works"
        if behaviour == "503":
            raise OSError("503")
        if behaviour == "declines":
            raise PermanentError("declined")
        charge = self.charges.setdefault((key, card), f"{card}-{len(self.charges)}")
        if behaviour == "hangs":
            self.hanging.set()
            await asyncio.Event().wait()
        if behaviour == "resets":
            raise ConnectionResetError
        return charge

    async def refund(self, charge):
        self.refunds.append(charge)

    async def abort(self, key):
        self.refunds += [charge for (each, _), charge in self.charges.items() if each == key]


@pytest.fixture
def provider():
    return Provider()


async def unknown_steps(handle):
    return [step.name for step in (await handle.info()).steps if step.outcome_unknown]
