import pytest

from bikesched._store.dsn import parse_dsn
from bikesched._store.session import Session
from tests.stress.servers import CONNECTION_ERRORS
from tests.support.waiting import until


async def test_an_engine_transaction_that_stalls_between_parse_and_bind_loses_its_locks(make_node, dsn, db):
    """The server then counts as active, so neither its idle timeout nor its statement timeout ends the wait."""
    await make_node(node_timeout=4).start()
    connection = await parse_dsn(dsn).connect()
    with pytest.raises(CONNECTION_ERRORS):
        async with Session(connection, "public", timeout=3).atomic():
            await connection.execute("SELECT pg_advisory_xact_lock(1)")
            await connection.prepare("SELECT 1")  # asyncpg's first half of any statement that it has not cached
            await until(lambda: db.fetchval("SELECT pg_try_advisory_xact_lock(1)"))
