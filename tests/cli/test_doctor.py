import asyncpg

from tests.support.databases import dsn_with
from tests.support.waiting import until


def troubles(result):
    return {finding["check"]: finding for finding in result.json["findings"] if finding["status"] != "ok"}


async def test_a_sound_installation_passes(cli, node):
    result = await cli("doctor")
    assert result.code == 0 and "they arrive" in result.out and "->" not in result.out


async def test_missing_tables_and_a_lost_database(cli, proxy):
    result = await cli("doctor", "--json")
    assert result.code == 3 and "bikesched migrate" in troubles(result)["schema"]["message"]
    proxy.cut()
    result = await cli("doctor", "--json", "--dsn", proxy.dsn)
    assert (result.code, list(troubles(result))) == (3, ["connection"])


async def test_each_trouble_is_found_and_comes_with_advice(cli, node, db, dsn, monkeypatch):
    monkeypatch.setattr("bikesched._cli.commands.doctor.MANY_DEAD_ROWS", 10)
    monkeypatch.setattr("bikesched._cli.commands.doctor.NOTIFICATION_TIMEOUT", 0.5)
    await node.schedule("misspelt")
    await node.queue("mail").pause()
    await db.execute("BEGIN; SELECT txid_current()")
    writer = await asyncpg.connect(dsn)  # a backend reports its statistics when it ends
    await writer.execute(
        "BEGIN; INSERT INTO bikesched_paused_queues SELECT n, now() FROM generate_series(1, 40) n; ROLLBACK"
    )
    await writer.close()
    deaf = dsn_with(dsn, database="postgres")  # notifications do not cross databases

    async def with_bloat():
        result = await cli("doctor", "--json", "--old-after", "1ms", "--listen-dsn", deaf)
        return result if "bloat" in troubles(result) else None

    result = await until(with_bloat, 60)
    found = troubles(result)
    assert (result.code, set(found)) == (1, {"notifications", "handlers", "queues", "transactions", "bloat"})
    assert "'misspelt'" in found["handlers"]["message"]
    assert any(f"pg_terminate_backend({db.get_server_pid()})" in (f["advice"] or "") for f in result.json["findings"])
    assert all(finding["advice"] for finding in found.values())
