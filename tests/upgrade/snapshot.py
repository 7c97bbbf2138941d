"""What the public API says of all jobs, recurrences and events, as plain JSON that two releases can compare."""

import json

JOB_FIELDS = (
    "name queue state priority attempt cancel_reason compensating reference idempotency_key group parent_id "
    "recurrence_id created_at run_at started_at ended_at"
)


def fields(record, names):
    return record and {name: getattr(record, name) for name in names.split()}


async def all_jobs(node, **filters):
    page = await node.admin.jobs(limit=500, **filters)
    assert page.next is None
    return page.items


async def snapshot(node):
    found = {}
    for job in await all_jobs(node):
        info = await node.job(job.id).info()
        found[f"job {info.id}"] = fields(info, JOB_FIELDS) | {
            "error": fields(info.error, "type message traceback"),
            "progress": fields(info.progress, "done total message"),
            "steps": {step.name: fields(step, "attempts ended_at wake_at events") for step in info.steps},
        }
    for recurrence in await node.admin.recurring():
        # One that is paused or dormant has no upcoming times since 0.2, but keeps its next time.
        upcoming = "" if recurrence.paused or recurrence.declared else "upcoming"
        found[f"recurrence {recurrence.id}"] = fields(
            recurrence, f"name missed paused next_at {upcoming} count limit job_id error"
        )
    for event in (await node.admin.events()).items:
        found[f"event {event.id}"] = fields(event, "name key")
    return json.loads(json.dumps(found, default=str))
