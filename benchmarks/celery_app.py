"""The Celery application of `benchmarks.beside_celery`. Its workers import only this."""

import os
import struct
import time

from celery import Celery

STAMP = struct.Struct("d")

app = Celery(broker=os.environ["BENCH_BROKER"])
app.conf.update(task_ignore_result=True, worker_enable_remote_control=False, worker_disable_rate_limits=True)
_stamps = os.open(os.environ["BENCH_STAMPS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def stamp(number: int, text: str) -> None:
    """Appending the time to a file costs microseconds, and works from any kind of pool."""
    os.write(_stamps, STAMP.pack(time.monotonic()))


task = app.task(name="job")(stamp)
