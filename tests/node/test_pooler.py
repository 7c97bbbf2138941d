"""Behind PgBouncer in transaction mode."""

import asyncio
import os
import socket
from functools import partial

import asyncpg
import pytest

from bikesched import JobCancelled
from tests.node.worker import handlers, round_trip
from tests.stress.servers import PGBOUNCER
from tests.support.databases import dsn_with, keywords_of
from tests.support.nodes import reaches
from tests.support.waiting import until

DEAF = "LISTEN delivers nothing"

pytestmark = pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")


@pytest.fixture
async def pooled(proxy, spawn, tmp_path, request):
    """It reaches the server through the proxy, because it refuses root and so cannot use a private socket."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    mode, size = getattr(request, "param", ("transaction", 3))
    server = keywords_of(proxy.dsn)
    login = " ".join(f"{key}={server[key]}" for key in ("user", "password") if key in server)
    lines = ["[databases]", f"{server['dbname']} = host=127.0.0.1 port={proxy.port} {login}", "[pgbouncer]"]
    lines += ["listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir =", "auth_type = any"]
    lines += [f"pool_mode = {mode}", f"default_pool_size = {size}", "server_round_robin = 1"]
    (tmp_path / "pgbouncer.ini").write_text("\n".join([*lines, "user = nobody" if os.geteuid() == 0 else ""]) + "\n")
    process = spawn("-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", PGBOUNCER, tmp_path / "pgbouncer.ini")
    await process.wait_for_output("process up")
    yield dsn_with(proxy.dsn, port=port)
    assert process.output.count("when not linked") <= 2, "notifications were left flowing into the pooler"


@pytest.mark.parametrize("through", ["a DSN", "a function"])
async def test_everything_works_by_polling(pooled, make_node, caplog, through):
    database = pooled if through == "a DSN" else partial(asyncpg.connect, pooled, statement_cache_size=0)
    async with (
        make_node(database, schema="jobs", node_timeout=6) as worker,
        make_node(database, schema="jobs", work=False) as producer,
    ):
        worker.include(handlers)
        await asyncio.gather(*(round_trip(producer, idempotency_key=n, delay=n / 100) for n in range(20)))
        hanging = await producer.schedule("hang")
        await reaches(hanging, "running")
        assert await hanging.cancel()
        with pytest.raises(JobCancelled):
            await hanging.result(20)
        await producer.queue("default").pause()
        paused = await producer.schedule("echo", 1)
        await round_trip(producer, queue="other")
        assert (await paused.info()).state == "scheduled"
        await producer.queue("default").resume()
        assert await paused.result(20) == 1
        await until(lambda: caplog.text.count(DEAF) >= 2)
    assert [DEAF in message for message in caplog.messages] == [True, True]  # once for each node, and nothing else


@pytest.mark.parametrize(
    ("pooled", "direct"), [(("transaction", 3), True), (("session", 20), False)], indirect=["pooled"]
)
async def test_a_node_listens_through_listen_dsn_or_a_pooler_in_session_mode(
    pooled, make_node, dsn, db, caplog, direct
):
    async with make_node(pooled, listen_dsn=dsn if direct else None) as node:
        node.include(handlers)
        await round_trip(node)
        await db.execute("BEGIN")
        handle = await node.schedule("echo", 1, connection=db)
        await asyncio.sleep(1.2)  # long enough for it to notice that no notifications arrive
        await db.execute("COMMIT")
        assert await handle.result(20) == 1
    assert caplog.messages == []
