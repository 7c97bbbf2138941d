import shlex

import pytest

from tests.support.databases import dsn_with
from tests.support.proxy import Proxy

REFUSED = {
    "jobs show nope": "must be a UUID, not 'nope'",
    "jobs retry nope": "must be a UUID, not 'nope'",
    "jobs list --state broken": "not 'broken'",
    "jobs list --after 12": "cursor",
    "jobs list --limit 0": "limit must be",
    "jobs list --since 2027-01-31": "has no time zone",
    "jobs list --since 2027-01-32": "'2027-01-32' is neither",
    "jobs list --since yesterday": "'yesterday' is neither",
    "jobs list --before 0001-01-01T00:00+14:00": "out of range",
    "jobs delete --reference '' --yes": "reference is blank",
    "jobs list --schema ''": "schema must have",
    "jobs list --app nowhere": "MODULE:NAME",
    "schedule mail '{oops'": "not JSON",
    "schedule mail '\"\udcff\"'": "not JSON",
    "schedule ''": "job must have",
    "schedule mail --delay -5": "'-5' is not a duration",
    "schedule mail --delay 1h30": "'1h30' is not a duration",
    "schedule mail --delay 999999999999w": "1,000 years",
    "schedule mail --delay 1 --at 1h": "cannot be given together",
    "schedule mail --priority 99999999999": "priority must be",
    "schedule mail --file /": "cannot read /",
    "publish paid key ''": "not JSON",
    "publish paid key --ttl 0": "ttl must be",
    "worker shop:app --slots 0": "--slots",
    "bogus": "No such command",
}


async def test_bad_input_is_named_and_stores_nothing(cli, node, db):
    for command, message in REFUSED.items():
        result = await cli(*shlex.split(command))
        assert (command, result.code, result.out, message in result.err) == (command, 2, "", True), result.err
    assert await db.fetchval("SELECT (SELECT count(*) FROM bikesched_jobs) + count(*) FROM bikesched_events") == 0


async def test_no_error_shows_a_password(cli, proxy):
    proxy.cut()
    dsn = dsn_with(proxy.dsn, password="hunter2")
    for code, *arguments in [
        (3, "jobs", "list", "--dsn", dsn),
        (3, "doctor", "--dsn", dsn),
        (2, "migrate", "--dsn", dsn.replace("postgresql", "mysql")),
        (2, "migrate", dsn),
        (2, "migrate", "user=shop password=hunter2"),
        (2, "migrate", "user=shop password=a&hunter2"),
        (2, "migrate", r"user=shop password='a\' hunter2'"),
        (2, "worker", dsn),
        (2, dsn),
        (2, "jobs", "list", "postgresql://shop@azure:hunter2@host/shop"),
        (2, "schedule", "mail", "--delay", f"postgresql://shop:{'hunter2' * 9}"),
    ]:
        result = await cli(*arguments)
        assert result.code == code and "hunter2" not in result.out + result.err


async def test_each_host_that_is_down_is_named(cli, dsn, proxy):
    with Proxy(dsn) as other:
        proxy.cut()
        other.cut()
        hosts = [f"127.0.0.1:{each.port}" for each in (proxy, other)]
        result = await cli("nodes", "--dsn", f"postgresql://ann:hunter2@{','.join(hosts)}/shop")
    assert result.code == 3 and all(host in result.err for host in hosts) and "hunter2" not in result.err


async def test_a_database_without_tables_is_taken_for_a_mistake(cli, db):
    for command in ("schedule mail", "publish paid 1", "jobs list", "queues list", "recurring list", "nodes", "doctor"):
        result = await cli(*command.split())
        assert result.code == 3 and "bikesched migrate" in result.out + result.err
    assert await db.fetchval("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'bikesched%'") == 0


async def test_no_database_says_how_to_name_one(cli, monkeypatch):
    monkeypatch.delenv("BIKESCHED_DSN")
    assert (await cli("jobs", "list")).err == "Error: no database: pass --dsn, or set BIKESCHED_DSN\n"


@pytest.mark.parametrize(
    ("hidden", "argument", "code", "expected"),
    [("typer", "--help", 1, "[cli]"), ("uvicorn", "ui", 2, "[web]"), ("uvicorn", "--version", 0, "bikesched 0.")],
)
async def test_a_missing_extra_is_one_line(spawn, hidden, argument, code, expected):
    program = f"import sys; sys.modules[{hidden!r}] = None; from bikesched._cli import main; main()"
    process = spawn("-c", program, argument)
    assert await process.wait(60) == code
    [line] = process.output.splitlines()
    assert expected in line
