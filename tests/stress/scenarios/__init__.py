"""Each scenario is an async function of a `Trial`, and its docstring says what it does."""

import asyncio
import time
import traceback
from random import Random

from tests.stress.report import Report
from tests.stress.scenarios import (
    database,
    deployments,
    neighbours,
    network,
    processes,
    recovery,
    sizes,
    soak,
    upgrades,
)
from tests.stress.servers import Postgres
from tests.stress.stage import Trial

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        processes.kills,
        processes.zombie,
        processes.rolling_restart,
        database.restart,
        database.crash,
        database.down_at_completion,
        database.long_outage,
        database.out_of_connections,
        database.read_only,
        database.failover,
        database.unreplicated,
        network.cut_off,
        network.hang,
        network.lost_answers,
        network.latency,
        deployments.pgbouncer,
        deployments.pgbouncer_listen,
        deployments.old_snapshot,
        deployments.no_ddl_role,
        deployments.two_schemas,
        upgrades.upgrade,
        neighbours.hostile_neighbour,
        recovery.recovery,
        sizes.backlog,
        sizes.limits,
        soak.soak,
    )
}


async def play(scenario, seed, scale, **options):
    """Run one scenario on a server of its own, so that what it leaves behind cannot touch the next."""
    report, began = Report(scenario.__name__), time.monotonic()
    allowed = 120 + scale * {soak.soak: 1500, upgrades.upgrade: 600, deployments.old_snapshot: 600}.get(scenario, 240)
    try:
        async with asyncio.timeout(allowed), Postgres.fresh() as postgres:
            await scenario(Trial(postgres, report, Random(f"{seed} {report.scenario}"), scale, **options))
    except Exception:
        report.violation("did not finish", traceback.format_exc())
    report.seconds = time.monotonic() - began
    return report
