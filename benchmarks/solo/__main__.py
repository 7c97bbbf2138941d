"""The command line of the measurements of bikesched alone."""

import argparse
import asyncio
import sys
import time

from benchmarks.process import ProcessFailed, call_in_process
from benchmarks.server import describe_server, fresh_database, running_server
from benchmarks.solo import (
    backlogs,
    checking,
    connections,
    encryption,
    faces,
    fairness,
    limits,
    long_lived,
    operating,
    own_transactions,
    primary,
    processes,
    readers,
    sizes,
    timers,
    wide,
)
from benchmarks.solo.figures import Measurement, table

MEASUREMENTS: dict[str, Measurement] = {
    measure.__name__.replace("_", "-"): measure
    for module in (
        wide,
        primary,
        own_transactions,
        connections,
        sizes,
        timers,
        backlogs,
        fairness,
        faces,
        encryption,
        long_lived,
        operating,
        processes,
        checking,
        readers,
        limits,
    )
    for measure in module.MEASUREMENTS
}


async def run(server: str, names: list[str], scale: float) -> bool:
    print(await describe_server(server))
    worked = True
    for name in names:
        began = time.monotonic()
        try:
            async with fresh_database(server) as dsn:
                figures = await call_in_process(MEASUREMENTS[name], dsn, scale)
            print(f"\n{table(name, figures)}", flush=True)
        except ProcessFailed as error:
            print(f"\n{name} failed: {error}", flush=True)
            worked = False
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    return worked


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(MEASUREMENTS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.names if name not in MEASUREMENTS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(MEASUREMENTS)}")
    with running_server() as server:
        if not asyncio.run(run(server, arguments.names or list(MEASUREMENTS), arguments.scale)):
            raise SystemExit("Some measurements failed; their errors are above.")


if __name__ == "__main__":
    main()
