import pytest

from bikesched import Bikesched
from bikesched.testing import Harness


@pytest.fixture
async def harness(dsn):
    async with Harness(Bikesched(), dsn=dsn) as harness:
        yield harness


@pytest.fixture
def app(harness):
    """A started node on the harness's clock."""
    return harness.bikesched
