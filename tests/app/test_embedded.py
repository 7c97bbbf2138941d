import asyncio
import os
import signal
import stat
from pathlib import Path

import asyncpg
import pytest

from bikesched._base.errors import DatabaseError, InvalidArgument
from bikesched._embedded import Embedded, binaries
from tests.support.waiting import until

USER = """
import asyncio, sys, time, asyncpg
from bikesched._embedded import Embedded

async def drain(dsn):
    print("drained", await (await asyncpg.connect(dsn)).fetchval("SELECT 1"))

with Embedded(sys.argv[1]).running_sync() as dsn:
    try:
        print("joined")
        time.sleep(100)
    finally:
        asyncio.run(drain(dsn))
"""


async def ask(dsn, query):
    connection = await asyncpg.connect(dsn)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


def server_pid(folder):
    """None once the server has shut down cleanly."""
    try:
        return int((folder / "embedded/data/postmaster.pid").read_text().split()[0])
    except FileNotFoundError:
        return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, because creating the data is the slow part."""
    return tmp_path_factory.mktemp("embedded") / "my data"


async def test_it_is_private_durable_and_keeps_its_data(folder):
    embedded = Embedded(folder)
    async with embedded.running() as dsn:
        await ask(dsn, "CREATE TABLE kept AS SELECT 'é' AS letter")
        shown = [await ask(dsn, f"SHOW {name}") for name in ("listen_addresses", "fsync", "server_encoding")]
    assert shown == ["", "on", "UTF8"]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert server_pid(folder) is None
    async with embedded.running() as dsn:
        assert await ask(dsn, "SELECT letter FROM kept") == "é"


async def test_processes_share_a_server_that_the_last_one_stops(tmp_path, spawn):
    users = [spawn("-c", USER, tmp_path) for _ in range(3)]
    for user in users:
        await user.wait_for_output("joined", timeout=60)
    first_server = server_pid(tmp_path)
    async with Embedded(tmp_path).running() as dsn:
        for user in users:
            user.kill()
        assert await ask(dsn, "SELECT 1") == 1
        assert server_pid(tmp_path) == first_server
    assert server_pid(tmp_path) is None


async def test_killing_the_last_user_stops_the_server(folder, spawn):
    user = spawn("-c", USER, folder)
    await user.wait_for_output("joined")
    assert server_pid(folder)
    user.kill()
    await until(lambda: server_pid(folder) is None)


async def test_ctrl_c_leaves_the_server_up_until_the_user_has_drained(folder, spawn):
    user = spawn("-c", USER, folder)
    await user.wait_for_output("joined")
    user.interrupt()
    await user.wait()
    assert "drained 1" in user.output
    assert server_pid(folder) is None


async def test_a_cancelled_start_leaves_no_server(folder):
    starting = asyncio.create_task(Embedded(folder).running().__aenter__())
    await asyncio.sleep(0)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert server_pid(folder) is None


async def test_one_task_may_enter_and_another_leave(folder):
    running = Embedded(folder).running()
    assert await ask(await asyncio.create_task(running.__aenter__()), "SELECT 1") == 1
    await asyncio.create_task(running.__aexit__(None, None, None))
    assert server_pid(folder) is None


async def test_it_recovers_after_the_server_was_killed(folder):
    async with Embedded(folder).running() as dsn:
        await ask(dsn, "CREATE TABLE survivor AS SELECT 7 AS number")
        os.kill(server_pid(folder), signal.SIGKILL)
    async with Embedded(folder).running() as dsn:
        assert await ask(dsn, "SELECT number FROM survivor") == 7


async def test_an_awkward_path_and_environment_on_a_machine_with_no_postgres(tmp_path, monkeypatch):
    """The only test that uses conda-forge itself. It keeps the download in the real cache, so that happens once."""
    monkeypatch.setenv("BIKESCHED_POSTGRES_BIN", "")
    monkeypatch.setattr(binaries, "_machine_folders", list)
    monkeypatch.setenv("LC_ALL", "xx_XX.ISO-8859-1")
    monkeypatch.setenv("PGPORT", "1")
    async with Embedded(tmp_path / ("it's ü, 100% long " * 8)).running() as dsn:
        assert await ask(dsn, "SHOW server_encoding") == "UTF8"
        assert (await ask(dsn, "SHOW server_version")).startswith(f"{binaries.DOWNLOADED_MAJOR}.")
        # The time zones are files that the server finds by an absolute path.
        assert (
            await ask(dsn, "SELECT extract(hour FROM timestamptz '2026-01-01 00:00Z' AT TIME ZONE 'Asia/Tokyo')") == 9
        )


def test_a_server_that_cannot_start_shows_its_log(folder):
    with Embedded(folder).running_sync():
        settings = folder / "embedded/data/postgresql.auto.conf"
    settings.write_text("no_such_setting = 1\n")
    with pytest.raises(DatabaseError, match="no_such_setting"), Embedded(folder).running_sync():
        pass
    settings.write_text("")


def test_missing_binaries_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("BIKESCHED_POSTGRES_BIN", str(tmp_path))
    with pytest.raises(DatabaseError, match="BIKESCHED_POSTGRES_BIN"), Embedded(tmp_path).running_sync():
        pass


def test_a_file_is_no_folder():
    with pytest.raises(DatabaseError, match="cannot use the folder"), Embedded(Path(__file__)).running_sync():
        pass


@pytest.mark.parametrize("wrong", ["", None, "postgresql://db/shop"])
def test_the_folder_must_be_a_path(wrong):
    with pytest.raises(InvalidArgument, match="folder"):
        Embedded(wrong)
