"""The program that a `WorkerProcess` runs."""

import sys

from bikesched._cli.failures import report
from bikesched._cli.worker import run_child

if __name__ == "__main__":
    try:
        run_child()
    except Exception as error:
        sys.exit(report(error))
