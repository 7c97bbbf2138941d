"""Run the stress scenarios. Exits with 1 if a promise is broken or a figure is out of its bounds."""

import argparse
import asyncio
import json
import logging
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from tests.stress.report import Report
from tests.stress.scenarios import SCENARIOS, play

USUAL = [name for name in SCENARIOS if name != "soak"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.stress",
        description=__doc__,
        epilog="\n".join(f"{name:20}{scenario.__doc__}" for name, scenario in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="scenario", help="default: all but the soak")
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults and the workload")
    parser.add_argument("--scale", type=float, default=1, help="multiplies counts and durations")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the reports there")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    if not 0 < arguments.scale <= 100:
        parser.error("--scale must be more than 0 and at most 100")
    return arguments


def total_of(reports, is_full_run):
    total = Report("total")
    for report in reports:
        total.seconds += report.seconds
        total.jobs += report.jobs
        total.kills_and_stops += report.kills_and_stops
        for kind, found in report.violations.items():
            total.violations.setdefault(kind, []).extend([report.scenario] * len(found))
    total.measure("scenarios failed", sum(not report.passed for report in reports), at_most=0)
    if is_full_run:
        total.measure("jobs", total.jobs, at_least=1_000_000)
        total.measure("kills and stops", total.kills_and_stops, at_least=200)
    return total


async def main(arguments):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unwind, so that every server is stopped
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    names, reports = arguments.scenarios or USUAL, []
    for name in names:
        reports.append(await play(SCENARIOS[name], arguments.seed, arguments.scale))
        print(reports[-1], flush=True)
    total = total_of(reports, is_full_run=arguments.scale >= 1 and set(USUAL) <= set(names))
    print(total)
    if arguments.json:
        rows = [
            asdict(report) | {"lost": report.lost, "doubly_recorded": report.doubly_recorded, "passed": report.passed}
            for report in (*reports, total)
        ]
        document = {"seed": arguments.seed, "scale": arguments.scale, "reports": rows}
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return 0 if total.passed else 1


if __name__ == "__main__":
    logging.getLogger("bikesched").setLevel(logging.ERROR)  # the callers' warnings of outages are expected
    try:
        sys.exit(asyncio.run(main(parse_arguments())))
    except asyncio.CancelledError:
        sys.exit("interrupted")
