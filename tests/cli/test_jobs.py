import asyncio
import getpass
import uuid

import pytest

from bikesched import Job, PermanentError, Retry, StepFailed
from tests.support.nodes import reaches

HOSTILE = "[bold red]x[/] :smile: \x1b[2J\x9b1m\u202e"
SPELLED = r"[bold red]x[/] :smile: \x1b[2J\x9b1m\u202e"


@pytest.fixture
async def failed(node):
    """A failed job that succeeds when it is retried."""
    errors = [PermanentError(HOSTILE)]

    @node.handler("flaky")
    async def flaky(job: Job[str]) -> str:
        if errors:
            raise errors.pop()
        return "mended"

    handle = await node.schedule(flaky, "secret", reference=HOSTILE)
    await reaches(handle, "failed")
    return handle


async def test_list_filters_and_pages(cli, node):
    ids = [str((await node.schedule("mail", reference=n % 2)).id) for n in range(5)]
    first = (await cli("jobs", "list", "--reference", 0, "--state", "scheduled,failed", "--limit", 2, "--json")).json
    rest = (await cli("jobs", "list", "--reference", 0, "--since", "1h", "--after", first["next"], "--json")).json
    assert ([job["id"] for job in first["items"] + rest["items"]], rest["next"]) == (ids[::-2], None)
    assert (await cli("jobs", "list", "--before", "1h")).out == "No jobs match.\n"
    assert (await cli("jobs", "counts", "--reference", 1, "--json")).json["scheduled"] == 2


async def test_show_says_why_a_job_is_stuck(cli, node):
    @node.handler("order")
    async def order(job: Job[str]) -> None:
        await job.wait_for_event("await-payment", "paid", "pi_1")

    waiting, unhandled = await node.schedule(order, "secret"), await node.schedule("nobody")
    await reaches(waiting, "waiting")
    shown = (await cli("jobs", "show", waiting.id)).out
    assert "for paid with key pi_1" in shown and "secret" not in shown
    assert (await cli("jobs", "show", waiting.id, "--payloads", "--json")).json["payload"] == '"secret"'
    assert "no live node handles" in (await cli("jobs", "show", unhandled.id)).out


async def test_show_gives_progress_in_full(cli, node):
    @node.handler("import")
    async def import_rows(job: Job[None]) -> None:
        await job.progress(1_234_567, 2_000_000, "rows")
        await asyncio.Event().wait()

    handle = await node.schedule(import_rows)
    async for info in handle.watch():
        if info.progress:
            break
    assert "1,234,567 of 2,000,000 rows" in (await cli("jobs", "show", handle.id)).out
    await handle.cancel()


async def test_stored_text_is_neither_markup_nor_escapes(cli, node, failed):
    await node.publish("event", HOSTILE)
    for command in (["jobs", "list"], ["jobs", "failures"], ["jobs", "show", failed.id], ["events"]):
        shown = (await cli(*command)).out
        assert SPELLED in shown and not set(shown) & set("\x1b\x9b\u202e")
    as_json = await cli("jobs", "list", "--json")
    assert as_json.out.isascii() and as_json.json["items"][0]["reference"] == HOSTILE


async def test_an_action_records_who_took_it(cli, failed):
    assert (await cli("jobs", "retry", "--state", "failed")).out == "Retried 1 job.\n"
    assert await failed.result(30) == "mended"
    [entry] = (await cli("jobs", "show", failed.id, "--json")).json["history"]
    assert (entry["action"], entry["actor"]) == ("retry", getpass.getuser())
    assert (await cli("jobs", "retry", failed.id)).code == 1


async def test_run_now_cancel_and_delete_by_id(cli, node):
    @node.handler("later")
    async def later(job: Job[None]) -> int:
        return 1

    first, second = await node.schedule_many(later, [None, None], delay=3600)
    assert (await cli("jobs", "run-now", first.id, "--json")).json == {"changed": 1}
    assert await first.result(30) == 1
    assert (await cli("jobs", "cancel", second.id, uuid.uuid4())).code == 4
    assert (await cli("jobs", "cancel", second.id, "--reason", "by mistake")).code == 0
    assert (await reaches(second, "cancelled")).cancel_reason == "by mistake"
    assert (await cli("jobs", "delete", first.id, second.id)).out == "Deleted 2 jobs.\n"
    assert (await cli("jobs", "show", first.id)).code == 4


async def test_deleting_by_filter_takes_a_confirmation(cli, node):
    await node.schedule_many("mail", [1, 2])
    assert (await cli("jobs", "delete", "--yes")).code == 2
    unasked = await cli("jobs", "delete", "--name", "mail")
    assert unasked.code == 2 and "2 jobs; pass --yes" in unasked.err
    assert (await cli("jobs", "delete", "--all", stdin=b"n\n", terminal=True)).code == 1
    assert (await node.admin.counts())["scheduled"] == 2
    assert "Deleted 2 jobs" in (await cli("jobs", "delete", "--all", stdin=b"y\n", terminal=True)).out


async def test_jobs_that_arrive_during_the_question_are_left_alone(cli, node, monkeypatch):
    await node.schedule("mail")
    monkeypatch.setattr("typer.confirm", lambda *question, **options: node.sync.schedule("mail"))
    assert (await cli("jobs", "cancel", "--name", "mail", terminal=True)).out == "Cancelled 1 job.\n"
    assert (await node.admin.counts())["scheduled"] == 1


async def test_jobs_that_come_to_match_during_the_question_are_left_alone(cli, node, monkeypatch):
    first, second = await node.schedule_many("mail", [1, 2])
    await first.cancel()
    monkeypatch.setattr("typer.confirm", lambda *question, **options: node.sync.job(second.id).cancel())
    assert (await cli("jobs", "delete", "--state", "cancelled", terminal=True)).out == "Deleted 1 job.\n"
    assert (await cli("jobs", "delete", "--name", "mail", "--reference", " ", "--yes")).code == 2
    assert (await second.info()).state == "cancelled"


async def test_search_statistics_and_audit(cli, node, failed):
    handle = await node.schedule("mail", reference="order-4711", group="ada")
    assert str(handle.id) in (await cli("jobs", "search", "#4711", "--group", "ada")).out
    assert "permit since" in (await cli("jobs", "show", handle.id)).out
    assert (await cli("stats")).out.splitlines()[2].split()[:2] == ["flaky", "problem"]
    [group] = (await cli("jobs", "failures", "--json")).json
    await cli("jobs", "delete", "--error-group", group["error_group"], "--yes")
    [entry] = (await cli("audit", "--job", failed.id, "--json")).json["items"]
    assert (entry["action"], entry["actor"], entry["subject"]) == ("delete", getpass.getuser(), "flaky")
    assert "flaky" in (await cli("audit", "--kind", "jobs")).out


async def test_show_keeps_the_unsuccessful_and_the_latest_of_many_steps(cli, node, monkeypatch):
    monkeypatch.setattr("bikesched._cli.job_view.MAX_STEPS", 2)

    @node.handler("long")
    async def long(job):
        with pytest.raises(StepFailed):
            await job.step("step-failed", int, "x", retry=Retry(attempts=1))
        for name in ("step-early", "step-late"):
            await job.step(name, int)

    await (handle := await node.schedule(long, None)).result(20)
    shown = (await cli("jobs", "show", handle.id)).out
    assert [name in shown for name in ("step-failed", "step-early", "step-late", "2 of 3")] == [True, False, True, True]
