"""Finding out which other nodes have died, on this node's monotonic clock.

A node gives up its jobs at `LEASE_SHARE` of its timeout after its last heartbeat. That heartbeat came before this node
first saw it. So once it has seen no newer one for longer than that, the jobs are free. No step of a clock matters.
"""

from __future__ import annotations

import math

from bikesched._store.nodes import Peer

LEAST_SILENCE = 0.925  # of a node's timeout. The database's clock may account for the rest, and no more
# A node that has just started has seen no silence, and may not stay for a whole timeout. So it believes the database
# about the heartbeats that it finds, but gives a node that is still connected this much time to send another.
LEAST_SILENCE_AT_START = 0.5


class Peers:
    def __init__(self) -> None:
        self._deadlines: dict[str, tuple[Peer, float]] | None = None

    def observe(self, peers: list[Peer], now: float) -> bool:
        """Take note of the heartbeats that the database has just reported. Returns whether some node has gone."""
        known, self._deadlines = self._deadlines, {}
        for peer in peers:
            if known is None:
                least = LEAST_SILENCE_AT_START if peer["connected"] else 0
            elif (seen := known.get(peer["id"])) is not None and seen[0]["beat"] == peer["beat"]:
                self._deadlines[peer["id"]] = seen
                continue
            else:
                least = LEAST_SILENCE
            left = max(peer["timeout"] - max(peer["age"], 0), least * peer["timeout"])
            self._deadlines[peer["id"]] = peer, now + left
        return known is not None and not known.keys() <= self._deadlines.keys()

    def silent(self, now: float) -> list[Peer]:
        """The heartbeats whose nodes are dead, unless the database has newer ones."""
        return [peer for peer, deadline in (self._deadlines or {}).values() if deadline <= now]

    def next_deadline(self) -> float:
        return min((deadline for _, deadline in (self._deadlines or {}).values()), default=math.inf)
