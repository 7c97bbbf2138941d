"""`--reload`: watchfiles runs the supervisor in a child process, and restarts it when a Python file changes."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Set

from bikesched._cli.failures import report
from bikesched._cli.workers.logs import LogLevel, configure_logging
from bikesched._cli.workers.supervisor import Supervisor

logger = logging.getLogger("bikesched")

STOP_TIMEOUT = 86_400  # seconds; watchfiles needs one, but each worker already limits how long it drains


def run_with_reload(supervisor: Supervisor, log_level: LogLevel) -> None:
    from watchfiles import PythonFilter, run_process

    logging.getLogger("watchfiles").setLevel(logging.ERROR)
    run_process(
        ".",
        target=_supervise,
        args=(supervisor, log_level),
        watch_filter=PythonFilter(),
        callback=_log_changes,
        sigint_timeout=STOP_TIMEOUT,
    )


def _log_changes(changes: Set[tuple[object, str]]) -> None:
    logger.info("reloading, as %s has changed", min(path for _, path in changes))


def _supervise(supervisor: Supervisor, log_level: LogLevel) -> None:
    configure_logging(log_level)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    try:
        code = supervisor.run()
    except Exception as error:
        code = report(error)
    if code:
        logger.info("waiting for a change")


def _stop_when_orphaned() -> None:
    """Drain the workers if the watching process is killed, as it then cannot stop them."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
