from bikesched import Daily, Job
from tests.support.waiting import until


async def test_a_queue_is_paused_and_resumed(cli, node):
    @node.handler("mail", queue="mail")
    async def mail(job: Job[None]) -> str:
        return "sent"

    assert (await cli("queues", "pause", "mail", "--until", "1h")).code == 0
    handle = await node.schedule(mail)
    [queue] = (await cli("queues", "list", "--json")).json
    assert (queue["name"], queue["paused"], queue["due"]) == ("mail", True, 1)
    assert "paused" in (await cli("queues", "list")).out
    assert (await cli("queues", "resume", "mail")).out == "Resumed queue 'mail'.\n"
    assert await handle.result(30) == "sent"
    assert "no job or handler uses 'mial'" in (await cli("queues", "pause", "mial")).err


async def test_a_recurrence_is_controlled(cli, node):
    runs = []

    @node.handler("report")
    async def report(job: Job[None]) -> None:
        runs.append(job.id)

    await node.recurring("nightly").set(report, Daily("03:00"))
    await cli("recurring", "pause", "nightly")
    assert [(r["id"], r["state"]) for r in (await cli("recurring", "list", "--json")).json] == [("nightly", "paused")]
    await cli("recurring", "run-now", "nightly")
    await until(lambda: runs)
    await cli("recurring", "resume", "nightly")
    for command in (["list"], ["show", "nightly"]):
        shown = (await cli("recurring", *command)).out
        assert "active" in shown and "03:00" in shown
    assert [(await cli("recurring", "delete", "nightly")).code for _ in range(2)] == [0, 4]


async def test_nodes_are_listed(cli, make_node):
    await make_node(node_name="east").start()
    name, _, state, _, _, _, version, *_ = (await cli("nodes")).out.splitlines()[-1].split()
    assert (name, state, int(version)) == ("east", "alive", (await cli("migrate", "--json")).json["version"])
