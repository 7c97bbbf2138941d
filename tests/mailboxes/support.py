from itertools import count

from bikesched import Mailbox, TypedJob, WaitTimeout

INBOX = Mailbox("inbox", int)

_numbers = count()


def reader(node, name="read", **options):
    """Declare a job that takes as many messages of key "k" as its payload says, and returns them."""

    @node.handler(name, **options)
    async def read(job) -> list[int]:
        return [await job.receive(f"message-{n}", INBOX, "k") for n in range(job.payload)]

    return read


async def drain(job, key="k"):
    """Take all the messages that are there."""
    taken = []
    try:
        while True:
            taken.append(await job.receive(f"rest-{len(taken)}", INBOX, key, timeout=0))
    except WaitTimeout:
        return taken


async def unread(node, key="k"):
    """What a new job finds in the mailbox."""

    @node.handler(f"drain-{next(_numbers)}")
    async def drains(job) -> list[int]:
        return await drain(job, key)

    return await (await node.schedule(drains)).result(20)


async def crash_after_take(db, handle):
    """Leave the job as a run does that dies once its take of "message-0" is committed. No node may have run it."""
    await db.execute("UPDATE bikesched_jobs SET run = 1, node_id = id, lane = NULL WHERE id = $1", handle.id)
    await db.execute(
        """SELECT bikesched_record_steps($1, ARRAY[$1]::uuid[], '{1}', '{message-0}', '{receive}', '{waiting}', '{1}',
           '{1}', '{0}', NULL, '{0}', ARRAY[$2])""",
        handle.id,
        '{"events": [["", "inbox", "k", true]]}',
    )
    await db.execute("SELECT bikesched_take_back(ARRAY[$1]::uuid[], '{1}')", handle.id)


async def left_in_doubt(client, db, message=1, **options):
    """A cancelled job, and the id of the message that it took just before a crash."""
    handle = await client.send(INBOX, "k", message, start=TypedJob("read", int).with_options(1), **options)
    await crash_after_take(db, handle)
    await handle.cancel()
    return handle, await db.fetchval("SELECT id FROM bikesched_messages WHERE taken_by = $1", handle.id)
