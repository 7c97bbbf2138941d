import threading

import pytest


@pytest.fixture
def gate():
    """Threads wait for it. It opens after the test, so that none is left behind."""
    event = threading.Event()
    yield event
    event.set()
