from tests.sagas.world import World
from tests.steps.helpers import PATIENCE, error_of, start


async def test_a_retry_is_previewed_refused_and_resolved(cli, node):
    world = World()

    async def handler(job):
        await job.step("reserve", world.do, compensate=world.undo)
        await job.step("label", world.do)
        return await job.step("mail", world.do)

    world.declines = {"mail"}
    await error_of(handle := await start(node, handler))
    refused = await cli("jobs", "retry", handle.id)
    assert refused.code == 1 and "step 'label' did work" in refused.err
    assert (await cli("jobs", "retry", "--all", "--json")).json == {"changed": 0, "refused": 1}
    preview = await cli("jobs", "retry", "--state", "failed", "--later", "redo", "--dry-run")
    assert "label: runs again, under a new key" in preview.out
    assert (await cli("jobs", "resolve", handle.id, "mail", "--result", "sent")).code == 2

    # This process has no handler, so a result of the wrong type fails the job, and is then corrected.
    assert (await cli("jobs", "resolve", handle.id, "mail", "--result", "7", "--later", "keep")).code == 0
    assert (await error_of(handle)).type == "SerializationError"
    assert (await cli("jobs", "resolve", handle.id, "mail", "--result", '"sent"', "--later", "keep")).code == 0
    assert await handle.result(PATIENCE) == "sent"
