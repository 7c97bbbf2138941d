from itertools import count

from bikesched import Mailbox, WaitTimeout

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
