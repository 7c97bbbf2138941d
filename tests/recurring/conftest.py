from datetime import timedelta

import pytest


class Clock:
    """Shifts the database's clock, which is the only one that recurrences go by."""

    def __init__(self, db):
        self._db = db

    async def now(self):
        return await self._db.fetchval("SELECT bikesched_now()")

    async def jump_to(self, moment):
        shift = moment - await self._db.fetchval("SELECT clock_timestamp()")
        await self._db.execute(
            "CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz "
            f"RETURN clock_timestamp() + interval '{shift.total_seconds():f} seconds'"
        )
        await self._db.execute("SELECT bikesched_notify('poll')")

    async def advance(self, **duration):
        await self.jump_to(await self.now() + timedelta(**duration))


@pytest.fixture
def clock(db):
    return Clock(db)
