"""Errors in the work of undoing itself, as opposed to those of a compensation. The job is postponed and tried again."""

from __future__ import annotations

import asyncio
import logging

from bikesched._base.errors import BikeschedError, ErrorInfo
from bikesched._base.retries import Retries
from bikesched._run.context import RunIdentity

logger = logging.getLogger("bikesched")

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
FORGET_AFTER = 30.0  # seconds after the job was due again, since another node may have taken it


def count_setback(run: RunIdentity, error: BaseException) -> float:
    """Returns the seconds to wait. `health()` names the error until the job gets past it."""
    info, setbacks, texts = ErrorInfo.of(error), run.node.setbacks, run.node.builder.codecs.texts
    job = f"job {run.id} ({run.handler.job.name})"
    if run.id in setbacks:
        retries, timer = setbacks[run.id]
        timer.cancel()
    else:
        retries = Retries(run.node.database.for_engine.failing, "go on undoing", FIRST_PAUSE, LONGEST_PAUSE)
        logger.error("could not go on undoing %s: %s\n%s", job, texts.logged(info), texts.logged_trace(info, error))
    pause = retries.failed(BikeschedError(f"{job}: {texts.logged(info)}"))
    setbacks[run.id] = retries, asyncio.get_running_loop().call_later(pause + FORGET_AFTER, forget_setbacks, run)
    return pause


def forget_setbacks(run: RunIdentity) -> None:
    if run.id in run.node.setbacks:
        retries, timer = run.node.setbacks.pop(run.id)
        timer.cancel()
        retries.succeeded()
