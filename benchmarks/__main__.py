"""The command line of the race."""

import argparse
import asyncio
from contextlib import AsyncExitStack
from functools import reduce
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks import beside_celery, beside_django
from benchmarks.contest import Contest, Setup
from benchmarks.race import race
from benchmarks.results import CLOSE, SLOW_FLUSH_MS, Results
from benchmarks.server import running_server
from benchmarks.systems import PACKAGES
from benchmarks.table import markdown
from benchmarks.workloads import WORKLOADS

CONTESTS: dict[str, Contest] = {**WORKLOADS, **beside_celery.CONTESTS, **beside_django.CONTESTS}
SYSTEMS = list(dict.fromkeys([*PACKAGES, beside_celery.CELERY, *beside_django.SYSTEMS]))


def milliseconds(text: str) -> list[float]:
    return sorted({float(part) for part in text.split(",")})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Race bikesched against its peers, on a temporary server or as a superuser at BIKESCHED_BENCH_DSN.",
    )
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"of {', '.join(CONTESTS)} (default: all)")
    parser.add_argument("--systems", default=",".join(SYSTEMS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--close-only",
        action="store_true",
        help=f"after the first round, run only the peers within {CLOSE}x of the fastest, and those that a goal names",
    )
    parser.add_argument(
        "--flush-ms",
        type=milliseconds,
        default=f"0,{SLOW_FLUSH_MS}",
        metavar="MS,...",
        help="delays to add to each flush of the WAL, each of which is a column (default: %(default)s)",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size and duration")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results as they come")
    parser.add_argument(
        "--load", type=Path, nargs="+", metavar="FILE", help="show results saved by --json together, instead of racing"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios to the fastest peer")
    arguments = parser.parse_intermixed_args()
    arguments.systems = [name.strip() for name in arguments.systems.split(",")]
    for given, known in ((arguments.workloads, list(CONTESTS)), (arguments.systems, SYSTEMS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    if not all(0 <= flush <= 100 for flush in arguments.flush_ms):
        parser.error("--flush-ms must be from 0 to 100, the range of PostgreSQL's commit_delay")
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def save(results: Results, path: Path | None) -> None:
    if path:
        path.write_bytes(TypeAdapter(Results).dump_json(results, indent=2) + b"\n")


async def run(server: str, arguments: argparse.Namespace) -> Results:
    contests = [CONTESTS[key] for key in dict.fromkeys(arguments.workloads or CONTESTS)]
    async with AsyncExitStack() as stack:
        setup = Setup(server, arguments.systems, arguments.scale, stack)
        async for results in race(
            setup, contests, arguments.flush_ms, arguments.rounds, close_only=arguments.close_only
        ):
            save(results, arguments.json)
    return results


def main() -> None:
    arguments = parse_arguments()
    if arguments.load:
        results = reduce(
            Results.updated, (TypeAdapter(Results).validate_json(path.read_bytes()) for path in arguments.load)
        )
        save(results, arguments.json)
    else:
        with running_server() as server:
            results = asyncio.run(run(server, arguments))
    print(markdown(results))
    if arguments.chart:
        from benchmarks.chart import draw  # matplotlib is slow to import

        draw(results, arguments.chart)
    if any(cell.error for row in results.rows for cell in row.cells.values()):
        raise SystemExit("Some measurements failed; their errors are above.")


if __name__ == "__main__":
    main()
