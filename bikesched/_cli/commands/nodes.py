"""`bikesched nodes`."""

from bikesched._cli.output import AsJson, print_json, print_table, status
from bikesched._cli.target import Target


async def nodes(target: Target, as_json: AsJson = False) -> None:
    """List the working nodes."""
    async with target.client() as bikesched:
        found = await bikesched.admin.nodes()
    if as_json:
        print_json(found)
        return
    rows = []
    for n in found:
        state = status("alive" if n.alive else "dead")
        rows.append((n.name, str(n.pid), state, n.running, n.slots, n.queues or "all", n.schema_version, n.seen_at))
    headings = ["Node", "Pid", "State", "Running", "Slots", "Queues", "Schema version", "Last seen"]
    print_table(headings, rows, "No node is working.")
