"""What only a test raises."""

from bikesched import BikeschedError, UsageError


class NotSettled(BikeschedError, TimeoutError):
    """Jobs were still running or due when the harness's patience ended. The message names them."""


class ReplayError(UsageError):
    """Under `replay=True`, a handler did not do on a replay what it had done before. It fails the job."""
