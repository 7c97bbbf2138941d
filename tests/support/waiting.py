"""Wait on a condition instead of sleeping."""

import asyncio
import inspect
import time


async def until(predicate, timeout=20):
    """Call a sync or async `predicate` until its value is truthy, and return that value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition was still {value!r} after {timeout} s")
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)
