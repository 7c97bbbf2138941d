"""An outside system that honours idempotency keys. Tests judge by its ledger."""

import asyncio

from bikesched import PermanentError, current_step


class World:
    def __init__(self):
        self.ledger = []  # what it did, such as "charge#1"
        self.declines = set()  # the steps that it refuses
        self.hangs = set()  # the steps that it carries out and never answers
        self._answers = {}

    async def do(self, *given) -> str:
        step = current_step()
        if step.name in self.declines:
            raise PermanentError(f"{step.name} was declined")
        if step.key not in self._answers:
            number = 1 + sum(entry.startswith(f"{step.name}#") for entry in self.ledger)
            self._answers[step.key] = f"{step.name}#{number}"
            self.ledger.append(" ".join([self._answers[step.key], *given]))
        if step.name in self.hangs:
            await asyncio.Event().wait()
        return self._answers[step.key]

    async def undo(self, result):
        if f"undo {result}" in self.declines:
            raise PermanentError("it cannot be undone")
        if (key := current_step().key) not in self._answers:
            self._answers[key] = None
            self.ledger.append(f"undo {result}")

    def mend(self):
        self.declines.clear()
        self.hangs.clear()
