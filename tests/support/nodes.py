"""Nodes in the test's own process."""

import asyncio

import pytest

from bikesched import Bikesched, Retry
from tests.support.waiting import until

QUICK = Retry(attempts=3, delay=0.01, factor=1, jitter=0)
ONCE = Retry(attempts=1)


@pytest.fixture
async def make_node(dsn):
    """Makes nodes on the test's database, and stops those that were started. They never poll within a test's time."""
    nodes = []

    def make(database=None, **settings):
        nodes.append(Bikesched(database or dsn, **{"poll_interval": 3600, "shutdown_timeout": 1, **settings}))
        return nodes[-1]

    yield make
    await asyncio.gather(*(node.stop() for node in nodes))


@pytest.fixture
async def node(make_node):
    """A started node. Handlers can be added to it as it runs."""
    node = make_node()
    await node.start()
    return node


@pytest.fixture
async def producer(make_node):
    """A started node that runs no jobs."""
    producer = make_node(work=False)
    await producer.start()
    return producer


async def reaches(handle, state):
    """Wait until the job is in that state, and return its info."""

    async def arrived():
        info = await handle.info()
        return info if info.state == state else None

    return await until(arrived)


def node_of(bikesched):
    """The node of a started instance, for the status that it reports."""
    return bikesched._node()


def is_dispatching(bikesched):
    """Whether a statement that finishes or claims jobs is in flight."""
    return node_of(bikesched).dispatching
