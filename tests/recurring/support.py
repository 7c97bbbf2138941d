from tests.support.waiting import until


def recorder(node, name="tick", **options):
    """Declare a handler, and return the list that it adds each of its jobs to."""
    jobs = []

    @node.handler(name, **options)
    async def record(job):
        jobs.append(job)

    return jobs


async def rested(recurring, count):
    """Wait until that many occurrences have ended, and return the info."""

    async def arrived():
        info = await recurring.info()
        return info if info and info.count >= count and info.job_id is None else None

    info = await until(arrived)
    assert info.count == count
    return info


async def nothing_is_due(db):
    return await db.fetchval(
        "SELECT coalesce(bikesched_next_recurrence() > bikesched_now(), true) "
        "AND NOT EXISTS (SELECT FROM bikesched_recurrences WHERE job_id IS NOT NULL)"
    )
