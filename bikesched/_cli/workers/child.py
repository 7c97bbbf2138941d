"""The program that a `WorkerProcess` runs."""

import json
import os
import sys

from bikesched._cli.failures import report
from bikesched._cli.workers.node import NodeOptions, run_node
from bikesched._cli.workers.processes import OPTIONS_VARIABLE, Parent

if __name__ == "__main__":
    try:
        options = json.loads(os.environ.pop(OPTIONS_VARIABLE))
        application, parent = options.pop("application"), Parent(*options.pop("sockets"))
        run_node(application, NodeOptions(**options), None, parent)
    except Exception as error:
        sys.exit(report(error))
