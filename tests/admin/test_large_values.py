"""What an operator reads is bounded in bytes, as well as in rows."""


async def test_pages_of_large_events_end_early_and_leave_none_out(producer):
    ids = [await producer.publish("news", n, "x" * 5_000_000) for n in range(3)]
    first = await producer.admin.events()
    second = await producer.admin.events(after=first.next)
    assert [[event.id for event in page.items] for page in (first, second)] == [ids[:0:-1], ids[:1]]
    assert {len(event.payload) for page in (first, second) for event in page.items} == {5_000_002}
    assert second.next is None and (await producer.admin.events(before=second.previous)).items == first.items
    assert len((await producer.admin.events(values=False)).items) == 3


async def test_a_long_page_of_jobs_is_whole_although_it_is_read_in_batches(producer):
    handles = await producer.schedule_many("job", range(300))
    page = await producer.admin.jobs(limit=290)
    rest = await producer.admin.jobs(after=page.next)
    assert [job.id for job in (*page.items, *rest.items)] == sorted((handle.id for handle in handles), reverse=True)
