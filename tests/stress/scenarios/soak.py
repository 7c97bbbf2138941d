"""Twenty minutes of steady work with a short retention. Nothing may grow."""

import asyncio
import statistics
import subprocess
import time

SAMPLES = 20
RETENTION = 30
USAGE = """
    SELECT (SELECT count(*) FROM pg_stat_activity WHERE application_name ^@ 'bikesched'),
           (SELECT count(*) FROM bikesched_jobs),
           (SELECT sum(pg_total_relation_size(oid))::float8 / 2 ^ 20 FROM pg_class
            WHERE relkind = 'r' AND relname ^@ 'bikesched_')"""

# How far the last quarter's median may be above that of the third, as a factor and an amount. The first half is for
# warming up: events outlive their jobs by five minutes, and vacuum has to come round a few times.
FLAT = {
    "node MB": (1.03, 1),
    "connections": (1, 6),
    "job rows": (1.25, 0),
    "table MB": (1.15, 1),
    "latency ms": (1.5, 5),
}


async def soak(trial):
    """Memory, connections, table sizes and latency stay flat."""
    settings = {"node_timeout": 30, "poll_interval": 10, "retention": RETENTION, "failed_retention": RETENTION}
    samples, period = trial.report.samples, 20 * 60 * trial.scale / SAMPLES
    async with trial.stage(load=0.3, history=RETENTION, **settings) as stage:
        began = time.monotonic()
        for _ in range(SAMPLES):
            times = []
            for node in stage.nodes * 5:
                took, _ = await asyncio.gather(stage.round_trip(node), asyncio.sleep(period / 15))
                times.append(took)
            async with stage.connection() as connection:
                usage = await connection.fetchrow(USAGE)
            values = (_megabytes(stage.nodes), *usage, statistics.median(times) * 1000)
            samples.append({"minute": (time.monotonic() - began) / 60, **dict(zip(FLAT, values, strict=True))})
    for name, (factor, amount) in FLAT.items():
        *_, third, last = (
            statistics.median(sample[name] for sample in samples[first : first + SAMPLES // 4])
            for first in range(0, SAMPLES, SAMPLES // 4)
        )
        # A shorter run is all warming up, so its figures are shown and not judged.
        trial.report.measure(f"{name} at the end", last, at_most=third * factor + amount if trial.scale >= 1 else None)


def _megabytes(nodes):
    """The resident memory of the largest node."""
    pids = ",".join(str(node.pid) for node in nodes)
    return max(map(int, subprocess.check_output(["ps", "-o", "rss=", "-p", pids]).split())) / 1024
