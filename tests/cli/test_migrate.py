TABLES = "SELECT count(*) FROM pg_tables WHERE tablename LIKE 'bikesched%' AND schemaname LIKE $1"


async def test_check_changes_nothing_and_passes_once_migrated(cli, db):
    before = await cli("migrate", "--check", "--json")
    assert (before.code, before.json["up_to_date"], await db.fetchval(TABLES, "%")) == (1, False, 0)
    assert (await cli("migrate")).code == 0
    assert (await cli("migrate", "--check")).code == 0


async def test_the_printed_sql_makes_what_migrate_makes(cli, db, monkeypatch):
    await cli("--schema", "direct", "migrate")
    with monkeypatch.context() as patch:
        patch.delenv("BIKESCHED_DSN")
        await db.execute((await cli("migrate", "--sql", "--schema", 'it\'s "odd"')).out)
    assert (await cli("migrate", "--check", "--schema", 'it\'s "odd"')).code == 0
    assert await db.fetchval(TABLES, 'it\'s "odd"') == await db.fetchval(TABLES, "direct") > 0
