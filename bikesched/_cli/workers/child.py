"""The program that a `WorkerProcess` runs."""

import json
import os
import sys

from bikesched._cli.failures import report
from bikesched._cli.workers.node import NodeOptions, run_node
from bikesched._cli.workers.processes import OPTIONS_VARIABLE

if __name__ == "__main__":
    try:
        options = json.loads(os.environ.pop(OPTIONS_VARIABLE))
        run_node(options.pop("application"), NodeOptions(**options), None, child=True)
    except Exception as error:
        sys.exit(report(error))
