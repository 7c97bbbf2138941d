"""A Django project, driven from outside: its own tests, its commands, its worker and its servers."""

import asyncio
import re

import httpx

from tests.django.conftest import PROJECT
from tests.support.waiting import until

# A pool whose connections the test drops, and a lease that soon lapses after a kill.
WORKER = """
DATABASES["default"] |= {"CONN_MAX_AGE": 0, "OPTIONS": {"application_name": "django", "pool": {"min_size": 2}}}
BIKESCHED |= {"node_timeout": 2}
"""


async def test_the_projects_own_tests_pass_and_its_test_database_is_dropped(spawn, environment, db):
    process = spawn("pytest", "-q", "-p", "no:cacheprovider", env=environment, cwd=PROJECT)
    assert await process.wait(110) == 0, process.output
    assert not await db.fetch("SELECT FROM pg_database WHERE datname = 'test_' || current_database()")
    assert await db.fetchval("SELECT to_regnamespace('jobs')") is None, "the tests have touched the real database"


async def test_from_migrate_to_a_worker_that_is_killed_and_a_server_that_forks(
    manage, spawn, environment, db, make_node, tmp_path
):
    async def titles():
        return sorted(row["title"] for row in await db.fetch("SELECT title FROM library_book"))

    migrate = manage("migrate", "library")
    assert await migrate.wait(60) == 0
    assert "bikesched's tables are at version" in migrate.output
    worker = manage("bikesched", "worker", "--settings=settings", "--node-name", "librarian", changes=WORKER)
    server = spawn(
        *("gunicorn", "--preload", "--workers=1", "--max-requests=1", "--bind=127.0.0.1:0", "wsgi"),
        env=environment | {"HOME": tmp_path},
        cwd=PROJECT,
    )
    url = re.search(r"Listening at: (\S+)", await server.wait_for_output("Booting worker", 60))[1]
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
        answers = [(await client.get(f"/order/{title}")).text.split() for title in ("a", "refused", "b")]
    assert len({pid for pid, _ in answers}) == 3 and {healthy for _, healthy in answers} == {"True"}
    await worker.wait_for_output("node 'librarian' is ready", 60)

    async with make_node(schema="jobs", work=False) as client:
        await until(lambda: db.fetchval("SELECT count(*) = 2 FROM jobs.bikesched_jobs WHERE state = 'succeeded'"))
        ours = "FROM pg_stat_activity WHERE application_name = 'django' AND datname = current_database()"
        assert await db.fetchval(f"SELECT count(pg_terminate_backend(pid)) {ours}") >= 2
        await until(lambda: db.fetchval(f"SELECT count(*) = 0 {ours}"))
        hidden = {"task": "library.elsewhere.hidden", "args": [1]}
        assert await (await client.schedule("django.tasks.default", hidden)).result(30) == -1
        await (await client.schedule("library.tasks.add_book", {"args": ["c"]})).result(30)
        await (await client.schedule("shelve-and-die", str(tmp_path))).result(90)
    assert worker.output.count("ended with signal 9") == 3
    assert await titles() == ["a", "after the commit", "b", "before the commit", "c", "in a session"]
    worker.terminate()
    assert await worker.wait(60) == 0


OPTIONS = 'TASKS["default"]["OPTIONS"]'
MISTAKES = {
    'DATABASES["default"]["ENGINE"] = "django.db.backends.sqlite3"': "must be on PostgreSQL, but .* is SQLite",
    'BIKESCHED["slots"] = 0': "BIKESCHED: slots must",
    f'{OPTIONS}["retries"] = 3': "OPTIONS.*: retries is not an option here",
    f'{OPTIONS}["tasks"]["library.tasks.gone"] = {{}}': "library.tasks.gone cannot be imported",
}


async def test_wrong_settings_stop_django_as_it_starts(manage):
    async def refused(changes, complaint):
        process = manage("check", changes=changes)
        assert await process.wait(90) == 1
        assert re.search(f"ImproperlyConfigured: .*{complaint}", process.output.splitlines()[-1])

    await asyncio.gather(*(refused(*mistake) for mistake in MISTAKES.items()))
