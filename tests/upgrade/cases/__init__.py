"""One application, unchanged between the releases, with a case for each state that a job can be left in.

Release 0.1 imports all of this, so it may use only what that release had.
"""

from tests.upgrade.cases import children, jobs, limits, recurring, sagas, steps
from tests.upgrade.cases.base import CASES, node

__all__ = ["CASES", "children", "jobs", "limits", "node", "recurring", "sagas", "steps"]
