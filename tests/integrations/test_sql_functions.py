"""bikesched_schedule and bikesched_publish."""

import json
import time
from datetime import timedelta

import asyncpg
import pytest
from pydantic import BaseModel

from bikesched import Job, JobFailed


class Mail(BaseModel):
    to: str


@pytest.fixture
async def node(make_node):
    node = make_node()

    @node.handler("mail", queue="outbox", priority=3)
    async def mail(job: Job[Mail]) -> str:
        return job.payload.to

    @node.handler("echo")
    async def echo(job):
        return job.payload

    @node.handler("await")
    async def wait(job):
        return await job.wait_for_event("paid", "paid", job.payload)

    await node.start()
    return node


async def test_a_payload_may_be_a_literal_text_json_or_any_other_value(node, db):
    spellings = {
        """, '{"to": "a"}'""": {"to": "a"},
        """, '{"to": "a"}'::text""": {"to": "a"},
        """, '{"to": "a"}'::varchar""": {"to": "a"},
        """, '{"to": "a"}'::json""": {"to": "a"},
        ", jsonb_build_object('to', 'a')": {"to": "a"},
        ", payload => '[1]'": [1],
        ", to_json('plain'::text)": "plain",
        ", 7": 7,
        ", ARRAY[1, 2]": [1, 2],
        ", NULL": None,
        "": None,
    }
    for spelling, expected in spellings.items():
        job_id = await db.fetchval(f"SELECT bikesched_schedule('echo'{spelling})")
        assert await node.job(job_id).result(20) == expected, spelling
    job_id = await db.fetchval("SELECT bikesched_schedule($1, $2)", "echo", json.dumps({"z": "\0", "a": 1}))
    assert list((await node.job(job_id).result(20)).items()) == [("z", "\0"), ("a", 1)]


async def test_ids_are_version_7_and_ascend(node, db):
    ids = [row[0] for row in await db.fetch("SELECT bikesched_schedule('other') FROM generate_series(1, 50)")]
    assert ids == sorted(set(ids))
    assert {job_id.version for job_id in ids} == {7}
    assert abs((ids[0].int >> 80) / 1000 - time.time()) < 60


async def test_options_and_the_handlers_defaults(node, db):
    plain = await node.job(await db.fetchval("""SELECT bikesched_schedule('mail', '{"to": "a"}')""")).info()
    assert (plain.queue, plain.priority) == ("outbox", 3)
    call = """SELECT bikesched_schedule('mail', '{}', delay => '1 hour', priority => 9, queue => 'q', attempts => 2,
        idempotency_key => 'k', reference => 'r', group_key => 'g', metadata => '{"a": 1}')"""
    job_id = await db.fetchval(call)
    info = await node.job(job_id).info()
    assert (info.queue, info.priority, info.reference, info.group, info.metadata) == ("q", 9, "r", "g", {"a": 1})
    assert info.run_at - info.created_at == timedelta(hours=1)
    assert await db.fetchval(call) == job_id
    assert (await node.schedule("mail", Mail(to="a"), idempotency_key="k")).id == job_id


async def test_unique_key_coalesces(node, db):
    call = "SELECT bikesched_schedule('echo', $1, unique_key => 'u', debounce => '1 hour')"
    assert await db.fetchval(call, "1") == await db.fetchval(call, "2")


async def test_a_payload_that_does_not_validate_fails_its_job_with_pydantics_message(node, db):
    job_id = await db.fetchval("""SELECT bikesched_schedule('mail', '{"too": "a"}')""")
    with pytest.raises(JobFailed, match="Field required"):
        await node.job(job_id).result(20)


async def test_bad_arguments_are_refused_by_name_and_store_nothing(node, db):
    refused = {
        "schedule(NULL)": "name must not be NULL",
        "schedule('')": "name must have 1 to 200",
        "schedule(repeat('n', 201))": "name must have 1 to 200",
        "schedule(E'a\\tb')": "name must not contain",
        "schedule('a', queue => E'a\\nb')": "queue must not contain",
        "schedule('a', 'not json')": "invalid input syntax for type json",
        "schedule('a', repeat('1', 16777217))": "payload has 16777217 bytes",
        "schedule('a', idempotency_key => repeat('k', 501))": "idempotency_key must have 1 to 500",
        "schedule('a', delay => '-1 s')": "delay must be zero or more",
        "schedule('a', run_timeout => '0 s')": "run_timeout must be more than zero",
        "schedule('a', delay => '1 s', at => now())": "only one of",
        "schedule('a', at => 'infinity')": "at is out of range",
        "schedule('a', debounce => '1 s')": "needs a unique_key",
        "schedule('a', attempts => 0)": "attempts must be",
        "schedule('a', metadata => '[]')": "metadata must be a JSON object",
        """schedule('a', metadata => '{"a": ["b", -1e5000]}')""": "metadata has a number",
        f"""schedule('a', metadata => '{{"a": {"[" * 2000}{"]" * 2000}}}')""": "metadata is nested",
        "publish('a', NULL)": "key must not be NULL",
        "publish('a', repeat('k', 501))": "key must have 1 to 500",
        "publish('a', 'k', '{')": "invalid input syntax for type json",
        "publish('a', 'k', ttl => '0 s')": "ttl must be more than zero",
    }
    for call, complaint in refused.items():
        with pytest.raises(asyncpg.DataError, match=complaint):
            await db.execute(f"SELECT bikesched_{call}")
    assert await db.fetchval("SELECT (SELECT count(*) FROM bikesched_jobs) + count(*) FROM bikesched_events") == 0


async def test_publish_wakes_a_job_and_is_idempotent(node, db):
    handle = await node.schedule("await", "pi_1")
    call = """SELECT bikesched_publish('paid', 'pi_1', '{"ok": true}', idempotency_key => 'e1')"""
    assert await db.fetchval(call) == await db.fetchval(call)
    assert await handle.result(20) == {"ok": True}


async def test_a_trigger_schedules_with_its_transaction_under_any_search_path(make_node, db):
    node = make_node(schema="My Jobs")

    @node.handler("welcome")
    async def welcome(job: Job[Mail]) -> str:
        return job.payload.to

    await node.start()
    await db.execute("""
        CREATE TABLE users ("to" text, job uuid);
        CREATE FUNCTION welcome() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.job := "My Jobs".bikesched_schedule('welcome', NEW); RETURN NEW; END $$;
        CREATE TRIGGER welcome BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION welcome();
        SET search_path = ''""")
    await db.execute("BEGIN; INSERT INTO public.users VALUES ('undone'); ROLLBACK")
    job_id = await db.fetchval("INSERT INTO public.users VALUES ('ann') RETURNING job")
    assert await node.job(job_id).result(20) == "ann"
    assert await db.fetchval('SELECT count(*) FROM "My Jobs".bikesched_jobs') == 1
