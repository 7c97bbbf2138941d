"""The command line of the race."""

import argparse
import asyncio
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.race import race
from benchmarks.results import Results
from benchmarks.server import running_server
from benchmarks.systems import PACKAGES
from benchmarks.table import markdown
from benchmarks.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Race bikesched against its peers, on a temporary server or as a superuser at BIKESCHED_BENCH_DSN.",
    )
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--systems", default=",".join(PACKAGES), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size and duration")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show results saved by --json instead of racing")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the ratios to the fastest peer")
    arguments = parser.parse_intermixed_args()
    arguments.systems = list(dict.fromkeys(name.strip() for name in arguments.systems.split(",")))
    for given, known in ((arguments.workloads, WORKLOADS), (arguments.systems, PACKAGES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    saved = TypeAdapter(Results)
    if arguments.load:
        results = saved.validate_json(arguments.load.read_bytes())
    else:
        workloads = arguments.workloads or list(WORKLOADS)
        with running_server() as server:
            results = asyncio.run(race(server, workloads, arguments.systems, arguments.rounds, arguments.scale))
    if arguments.json:
        arguments.json.write_bytes(saved.dump_json(results, indent=2) + b"\n")
    print(markdown(results))
    if arguments.chart:
        from benchmarks.chart import draw  # matplotlib is slow to import

        draw(results, arguments.chart)
    if any(cell.error for row in results.rows.values() for cell in row.cells.values()):
        raise SystemExit("Some measurements failed; their errors are above.")


if __name__ == "__main__":
    main()
