"""The outcomes that wait for a statement to store them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from uuid import UUID

from bikesched._node.dispatch.large_outcomes import LARGE_OUTCOME
from bikesched._run.run import Run
from bikesched._store.batcher import MAX_WEIGHT, pause_after_skips


class UnsentOutcomes:
    """`on_large` takes a run whose outcome is too large for a batch, and its size. `on_due` takes one to send again.

    Attributes:
        ready: The runs whose outcomes can be sent now, oldest first.
        skips: How often each outcome has been skipped.
        piled_up: A batch's worth of outcomes waits to be sent, and more jobs would add to them.
    """

    def __init__(self, on_large: Callable[[Run, int], None], on_due: Callable[[Run], None]) -> None:
        self.ready: list[Run] = []
        self.skips: dict[Run, int] = {}
        self.piled_up = False
        self._on_large = on_large
        self._on_due = on_due

    def take(self, most: int) -> list[Run]:
        """The next batch."""
        batch, count, weight = [], 0, 0
        for run in self.ready[:most]:
            count += 1
            if (size := _weight(run)) > LARGE_OUTCOME:
                self._on_large(run, size)
                continue
            batch.append(run)
            if (weight := weight + size) > MAX_WEIGHT:
                break
        del self.ready[:count]
        self.piled_up = weight > MAX_WEIGHT and sum(map(_weight, self.ready)) > MAX_WEIGHT
        return batch

    def resend_skipped(self, sent: list[Run], skipped: set[UUID]) -> list[Run]:
        """Have the skipped outcomes sent again after a pause. Returns the other runs."""
        stored = []
        for run in sent:
            skips = self.skips.pop(run, 0)
            if run.id in skipped:
                self.skips[run] = skips + 1
                asyncio.get_running_loop().call_later(pause_after_skips(skips), self._on_due, run)
            else:
                stored.append(run)
        return stored


def _weight(run: Run) -> int:
    """Roughly the bytes of the run's outcome."""
    outcome = run.outcome
    assert outcome is not None
    if outcome.result is not None:
        return len(outcome.result)
    error = outcome.error
    return sum(map(len, outcome.awaiting or ())) + (len(error.message) + len(error.traceback or "") if error else 0)
