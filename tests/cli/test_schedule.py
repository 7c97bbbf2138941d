import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from bikesched import Job, PermanentError
from bikesched._cli.commands.schedule import BATCH
from bikesched._cli.options import current_user

CLEAN = '{"id": 1, "to": "Zoë"}\n{"id": 2, "to": "a\u2028b"}\n'


@pytest.fixture(autouse=True)
async def tables(make_node):
    await make_node().migrate()


async def payloads(db):
    return [json.loads(row[0]) for row in await db.fetch("SELECT payload FROM bikesched_jobs ORDER BY id")]


async def test_a_job_is_stored_with_its_options(cli, node):
    options = ["--queue", "q", "--priority", "-3", "--reference", "4711", "--idempotency-key", "k", "--delay", "1h30m"]
    first = await cli("schedule", "mail", "{}", *options)
    info = await node.job(first.out.strip()).info()
    assert (info.name, info.queue, info.priority, info.reference) == ("mail", "q", -3, "4711")
    assert abs(info.run_at - info.created_at - timedelta(minutes=90)) < timedelta(seconds=5)
    assert (await cli("schedule", "mail", *options, "--json")).json == {"id": str(info.id), "created": False}


async def test_spellings_of_a_time(cli, db):
    for time in ("2099-01-31T09:00Z", "2099-01-31 10:00:00+01:00", "2099-01-31 09:00:00 UTC", "2099-01-31 09:00 utc "):
        assert (await cli("schedule", "mail", "--at", time)).code == 0
    stored = await db.fetchval("SELECT array_agg(run_at) FROM bikesched_jobs")
    assert stored == [datetime(2099, 1, 31, 9, tzinfo=UTC)] * 4


async def test_json_is_stored_as_it_was_typed(cli, db):
    await cli("schedule", "pay", '{"amount": 0.100000000000000000010}')
    stored = await db.fetchval("SELECT payload FROM bikesched_jobs")
    assert json.loads(stored, parse_float=Decimal) == {"amount": Decimal("0.100000000000000000010")}


async def test_wait_gives_the_result_or_the_failure(cli, node):
    @node.handler("halve")
    async def halve(job: Job[int]) -> dict[str, int]:
        if job.payload % 2:
            raise PermanentError("odd")
        return {"half": job.payload // 2}

    assert (await cli("schedule", "halve", 8, "--wait")).json == {"half": 4}
    failed, late = await cli("schedule", "halve", 7, "--wait"), await cli("schedule", "x", "--wait", "--timeout", "5ms")
    assert failed.code == 1 and "PermanentError: odd" in failed.err
    assert late.code == 1 and "has not ended in time" in late.err


async def test_values_are_shown_without_their_stored_envelope(cli, node):
    class Reply(BaseModel):
        text: str = "hi"

    @node.handler("greet")
    async def greet(job: Job[None]) -> Reply:
        return await job.step("reply", Reply, returns=Reply)

    answer = (await cli("schedule", "greet", "--wait", "--json")).json
    detail = await node.admin.job(answer["id"])
    assert answer["result"] == json.loads(detail.result) == json.loads(detail.step_results["reply"]) == {"text": "hi"}


async def test_publish_wakes_a_job_once_per_idempotency_key(cli, node):
    @node.handler("order")
    async def order(job: Job[None]):
        return await job.wait_for_event("paid", "paid", "pi_1")

    handle = await node.schedule(order)
    first, second = [await cli("publish", "paid", "pi_1", f'{{"n": {n}}}', "--idempotency-key", "e") for n in (1, 2)]
    assert first.code == 0 and first.out == second.out
    assert await handle.result(30) == {"n": 1}


async def test_a_file_gives_the_same_jobs_however_it_was_saved(cli, db, tmp_path):
    spellings = [CLEAN, "\ufeff" + CLEAN.rstrip(), "\n \t\n" + CLEAN.replace("\n", " \r\n\r\n")]
    for content in spellings:
        (tmp_path / "jobs.jsonl").write_bytes(content.encode())
        assert (await cli("schedule", "mail", "--file", tmp_path / "jobs.jsonl")).out == "Scheduled 2 jobs.\n"
    assert await payloads(db) == [{"id": 1, "to": "Zoë"}, {"id": 2, "to": "a\u2028b"}] * len(spellings)


async def test_keys_come_from_fields_so_a_file_can_be_sent_again(cli, db):
    command = ["schedule", "mail", "-f", "-", "--idempotency-field", "id", "--reference-field", "to", "--json"]
    first = (await cli(*command, stdin=CLEAN.encode())).json
    second = (await cli(*command, stdin=CLEAN.encode() + b'{"id": 3, "to": "c"}')).json
    assert (first["created"], second["created"], second["existing"], second["ids"][:2]) == (2, 1, 2, first["ids"])
    assert await db.fetchval("SELECT reference FROM bikesched_jobs WHERE id = $1", first["ids"][0]) == "Zoë"


async def test_a_bad_line_is_named_and_nothing_is_scheduled(cli, db):
    for line, options, problem in [
        (b'{"id": 3,}', [], "not JSON"),
        (b'{"to": "Zo\xeb"}', [], "not UTF-8"),
        (b"[" * 10_000, [], "not JSON"),
        (b'{"to": "c"}', ["--idempotency-field", "id"], "no field 'id'"),
        (b'{"id": null}', ["--idempotency-field", "id"], "the field 'id' must be"),
        (b'{"to": 5}', ["--app", "tests.cli.sample_app:bikesched"], "to"),
    ]:
        result = await cli("schedule", "mail", "-f", "-", *options, stdin=CLEAN.encode() + b"\n" + line)
        assert result.code == 2 and "line 4: " in result.err and problem in result.err, result.err
    assert await payloads(db) == []


async def test_a_refusal_in_a_later_batch_undoes_the_earlier_ones(cli, db):
    result = await cli("schedule", "mail", "-f", "-", stdin=b"1\n" * (BATCH + 1) + b'"%s"' % (b"x" * 2**24))
    assert result.code == 2 and f"line {BATCH + 2}: " in result.err
    assert await payloads(db) == []


@pytest.mark.parametrize("indent", [None, 2])
async def test_a_json_array_is_not_taken_for_one_job(cli, tmp_path, indent):
    (tmp_path / "jobs.json").write_text(json.dumps([{"id": 1}, {"id": 2}], indent=indent))
    result = await cli("schedule", "mail", "--file", tmp_path / "jobs.json")
    assert result.code == 2 and "line 1: this is a JSON array" in result.err


async def test_pasted_spaces_are_trimmed_and_the_user_is_audited(cli, node):
    options = ["--queue", " q", "--reference", "7\u00a0"]
    await cli("schedule", " mail ", *options)
    await cli("schedule", "mail\n", "--file", "-", *options, stdin=CLEAN.encode())
    await cli("publish", "paid ", " 7")
    await cli("jobs", "cancel", "--reference", "7", "--yes")
    assert [(job.name, job.queue, job.reference) for job in await node.admin.jobs()] == [("mail", "q", "7")] * 3
    assert [(event.name, event.key) for event in await node.admin.events()] == [("paid", "7")]
    audited = [(entry.action, entry.count) for entry in await node.admin.audit(actor=current_user())]
    assert audited == [("cancel", 3), ("publish", 1), ("schedule", 2), ("schedule", 1)]
    blank = await cli("schedule", "mail", "--idempotency-key", " ")
    assert (blank.code, "--idempotency-key is blank" in blank.err) == (2, True)
