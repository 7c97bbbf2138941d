"""What the supervisor makes of the health of its processes."""

from types import SimpleNamespace

import pytest

from bikesched import Health
from bikesched._cli.workers.supervisor import Supervisor


@pytest.mark.parametrize("ok", [True, False])
async def test_a_reason_fails_the_probe_only_if_its_process_is_not_ok(ok):
    async def health():
        return Health(ok, ("a reason",))

    supervisor = Supervisor("app:app", {}, 1, None)
    supervisor._workers[0] = SimpleNamespace(health=health)
    assert await supervisor._health() == Health(ok, ("a reason",))
