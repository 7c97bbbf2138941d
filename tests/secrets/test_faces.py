"""The UI, the command line, the blocking face and the harness, with `Encrypted`."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from bikesched import Bikesched, Encrypted, FixedRate, Job, Recurrence, Reencryption
from bikesched.testing import Harness
from tests.cli.conftest import cli  # noqa: F401
from tests.secrets.support import CANARY, NEW, OLD, OLD_ID, Login, dump_of
from tests.support.nodes import ONCE, reaches
from tests.web.conftest import connect, site, text_of  # noqa: F401


@pytest.fixture
async def node(make_node):
    await (node := make_node(serializer=Encrypted(OLD))).start()
    return node


@pytest.fixture
def app(monkeypatch):
    """Gives the options by which a command uses an application with those keys."""

    def options(*keys):
        monkeypatch.setitem(sys.modules, "vault", SimpleNamespace(bikesched=Bikesched(serializer=Encrypted(keys))))
        return "--app", "vault:bikesched"

    return options


@pytest.fixture
async def failed(node):
    async def renew(login: Login) -> Login:
        return Login(user="renewed", password=login.password)

    async def report() -> str:
        return "long " * 2000

    @node.handler("log-in", retry=ONCE)
    async def log_in(job: Job[Login]) -> None:
        await job.step("renew", renew, job.payload)
        await job.step("report", report)
        raise ValueError("the account is closed")

    return await reaches(await node.schedule(log_in, Login(user="ada", password=CANARY)), "failed")


async def test_values_are_shown_with_their_secrets_masked(failed, connect, cli, app):  # noqa: F811
    client = connect(show_payloads=True)
    page, shown = (
        await client.get(f"jobs/{failed.id}"),
        await cli("jobs", "show", failed.id, "--json", "--payloads", *app(OLD)),
    )
    for text in (text_of(page), shown.out):
        assert [part for part in ("renewed", "**********", "long long", "account is closed") if part not in text] == []
    assert CANARY not in page.text + shown.out
    without_app = await cli("jobs", "show", failed.id)
    assert f"[encrypted with the key {OLD_ID}]" in without_app.out
    assert "closed" not in without_app.out


async def test_the_command_says_whether_a_key_can_go(failed, cli, app):  # noqa: F811
    assert "needs serializer=Encrypted" in (await cli("reencrypt")).err
    lacking = await cli("reencrypt", *app(NEW))
    assert (lacking.code, OLD_ID in lacking.err, "Keep the old keys" in lacking.out) == (1, True, True)
    done = await cli("reencrypt", "--json", *app(NEW, OLD))
    assert (done.code, done.json) == (0, {"rewritten": 4, "left": 0, "missing_keys": [], "done": True})


async def test_the_blocking_face_reencrypts(node, dsn):
    await node.schedule("job", CANARY)
    blocking = Bikesched(dsn, serializer=Encrypted([NEW, OLD])).sync
    try:
        assert await asyncio.to_thread(blocking.admin.reencrypt) == Reencryption(1, 0, ())
    finally:
        await asyncio.to_thread(blocking.stop)


class Breaking(Recurrence):
    is_broken = False

    def next_after(self, moment):
        if Breaking.is_broken:
            raise ValueError(CANARY)
        return FixedRate(3600).next_after(moment)


async def test_the_error_of_a_recurrence_is_concealed(make_node, dsn, db, caplog, monkeypatch):
    node = make_node(serializer=Encrypted(OLD))
    async with Harness(node, dsn=dsn) as harness:
        await node.recurring("report").set("report", Breaking())
        monkeypatch.setattr(Breaking, "is_broken", True)
        await harness.advance(7200)
        assert (await node.recurring("report").info()).error == f"ValueError: {CANARY}"
        assert "cannot plan" in caplog.text
        assert CANARY not in caplog.text + await dump_of(db, dsn)
