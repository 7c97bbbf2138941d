"""The largest groups of a backlog, in each face."""

import asyncio

import httpx
import pytest
from prometheus_client import CollectorRegistry

from bikesched import InvalidArgument, TypedJob
from bikesched.contrib import prometheus
from bikesched.web import admin_app
from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.web.conftest import anybody

JOB = TypedJob("job")
MARKUP = "<b>[red]"


async def test_each_face_names_the_groups_with_the_most_due_jobs(node, cli):  # noqa: F811
    assert await node.admin.groups() == []
    await node.schedule_many(JOB, range(5), group=MARKUP)
    await node.schedule_many(JOB, range(9), group="later", delay=3600)
    await node.schedule_many(JOB, range(9))
    await node.schedule_many("mail", range(3), group="acme", queue="mail")
    await node.schedule_many(JOB, [JOB.with_options(n, group=n) for n in range(20)])

    largest = await node.admin.groups(limit=2)
    assert [(g.name, g.group, g.due, g.estimated) for g in largest] == [
        ("job", MARKUP, 5, False),
        ("mail", "acme", 3, False),
    ]
    assert [g.group for g in await node.admin.groups(queue="mail")] == ["acme"]
    with pytest.raises(InvalidArgument, match="limit"):
        await node.admin.groups(limit=0)

    assert [g["due"] for g in (await cli("groups", "--name", "mail", "--json")).json] == [3]
    assert MARKUP in (await cli("groups")).out

    transport = httpx.ASGITransport(admin_app(node, auth=anybody))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        for path in ("/queues", "/name?name=job"):
            page = (await client.get(path)).raise_for_status().text
            assert ">&lt;b&gt;[red]</a>" in page and MARKUP not in page

    prometheus.instrument(node, registry := CollectorRegistry())
    metrics = {metric.name: metric.samples for metric in await asyncio.to_thread(list, registry.collect())}
    depths = metrics["bikesched_group_depth"]
    assert len(depths) == 10 and (depths[0].labels, depths[0].value) == ({"name": "job", "group": MARKUP}, 5)


async def test_a_group_behind_the_jobs_that_are_read_is_estimated_from_a_sample(node, db):
    await db.execute("""
        INSERT INTO bikesched_jobs (
            id, created_at, run_at, priority, state, name, queue, payload, group_key, group_digest)
        SELECT gen_random_uuid(), at, at, 0, 'scheduled', 'job', 'default', repeat('x', 200), key, key::bytea
        FROM generate_series(1, 45000) n,
             LATERAL (SELECT now() - (45000 - n) * interval '1 ms', (n > 20000)::text) v (at, key)
    """)
    largest = await node.admin.groups()
    assert [(g.group, g.estimated) for g in largest] == [("true", True), ("false", True)]
    assert largest[0].due == pytest.approx(25000, rel=0.15)
