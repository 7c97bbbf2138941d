"""Testing jobs on a real database, with a clock that the test moves. The pytest plugin is in `plugin`."""

from bikesched.testing._blocking import BlockingHarness, StartBlockingHarness
from bikesched.testing._errors import NotSettled, ReplayError
from bikesched.testing._harness import Harness, HarnessOptions, StartHarness

__all__ = [
    "BlockingHarness",
    "Harness",
    "HarnessOptions",
    "NotSettled",
    "ReplayError",
    "StartBlockingHarness",
    "StartHarness",
]
