"""A node's right to the jobs that it has claimed."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass


@dataclass(slots=True)
class Lease:
    """The heartbeat's thread renews it, and the node's loop reads it. Times are on the monotonic clock.

    Attributes:
        expires: Until then, no other node can be given this one's jobs.
        generation: Rises when the node finds that it was declared dead. Earlier claims are then no longer its own.
        steady_since: When the present series of successful heartbeats began.
        forfeited: It lapsed because the process was frozen. No outcome is sent until that is counted as a crash.
    """

    expires: float = 0.0
    generation: int = 0
    steady_since: float = math.inf
    forfeited: bool = False

    def holds(self) -> bool:
        return time.monotonic() < self.expires
