import asyncio
import json

from tests.steps.helpers import start
from tests.streams.reading import TOKENS, say
from tests.support.waiting import until


async def test_a_stream_is_listed_and_followed_to_the_end_of_its_job(cli, node, db):
    followed = asyncio.Event()

    async def handler(job):
        await job.step("first", say, "one")
        await job.step("pause", followed.wait)
        await job.step("second", say, "\x9b two")

    handle = await start(node, handler)
    await until(lambda: handle.latest(TOKENS))
    following = asyncio.create_task(cli("jobs", "stream", handle.id, "tokens"))
    await until(lambda: db.fetchval("SELECT watched FROM bikesched_jobs"))
    followed.set()
    assert (await following).out == 'first\t"one"\nsecond\t"\\x9b two"\n'

    first, second = map(json.loads, (await cli("jobs", "stream", handle.id, "tokens", "--json")).out.splitlines())
    assert (first["kind"], first["step"], first["value"]) == ("item", "first", '"one"')
    assert (
        json.loads((await cli("jobs", "stream", handle.id, "tokens", "--json", "--after", first["cursor"])).out)
        == second
    )
    assert (await cli("jobs", "stream", handle.id)).out.split()[-3:] == ["tokens", "2", second["cursor"]]
    assert "It has: tokens" in (await cli("jobs", "stream", handle.id, "token")).err
    refused = await cli("jobs", "stream", handle.id, "tokens", "--after", "7")
    assert refused.code == 2 and "cursor" in refused.err
