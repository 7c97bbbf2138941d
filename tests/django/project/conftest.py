import pytest

from bikesched.contrib import django as integration


@pytest.fixture
def harness(transactional_db, bikesched_sync_harness):
    return bikesched_sync_harness(integration.bikesched)
