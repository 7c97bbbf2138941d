"""A delete says what it is about to lose, and what became of each job."""

from bikesched import Daily
from tests.admin.filling import fill
from tests.admin.slow_undoing import slow_to_undo


async def test_a_job_that_is_still_being_undone_is_not_called_unchanged(cli, node, monkeypatch):
    handle, refunded = await slow_to_undo(node, monkeypatch)
    assert "1 job will first be cancelled" in (await cli("jobs", "delete", "--all")).err
    result = await cli("jobs", "delete", handle.id, "--json")
    refunded.set()
    assert (result.code, result.json) == (0, {"changed": 0, "pending": 1})


async def test_the_question_names_work_that_stands_and_messages_that_differ(cli, node, db):
    await fill(db, "failed", 2)
    await db.execute("UPDATE bikesched_jobs SET state = 'compensation_failed' WHERE reference = 'order-0'")
    asked = (await cli("jobs", "delete", "--all", stdin=b"n\n", terminal=True)).err
    assert "1 job could not be undone" in asked and "no order 0" in asked and "no order 1" in asked


async def test_a_recurrence_is_found_despite_a_pasted_space_unless_another_has_it(cli, node):
    for recurrence in ("north", "north ", "south"):
        await node.recurring(recurrence).set("report", Daily("03:00"))
    for typed in ("north ", " south"):
        assert (await cli("recurring", "delete", typed)).code == 0
    assert [info.id for info in await node.admin.recurring()] == ["north"]
