"""One node: dispatch, which keeps its slots full, the heartbeat, and the background services."""
