"""The errors that the test harness raises."""

from bikesched import BikeschedError, UsageError


class NotSettled(BikeschedError, TimeoutError):
    """Jobs were still running or due when the harness's timeout passed. The message names them."""


class ReplayError(UsageError):
    """Under `replay=True`, a handler did not do on a replay what it had done before. It fails the job."""
