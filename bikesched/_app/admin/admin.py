"""The actions of `bikesched.admin`."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from datetime import timedelta
from typing import Unpack
from uuid import UUID

from bikesched._app import retrying
from bikesched._app.admin.filters import JobFilter, checked, refuse_blanks
from bikesched._app.admin.reading import AdminReads
from bikesched._base import arguments as check
from bikesched._base.errors import InvalidArgument
from bikesched._model.admin import (
    ACTS_ON,
    Action,
)
from bikesched._model.info import JobState
from bikesched._model.retry_plan import Later, RetryCount, RetryPlan, retry_options
from bikesched._store.bulk_actions import BulkAction

logger = logging.getLogger("bikesched")


class Admin(AdminReads):
    """What `bikesched.admin` is. The web UI and the command line are built on it.

    The methods that change jobs take the keywords of `JobFilter`, and need one of them or `all=True`.
    They work in batches, oldest first, on the jobs that existed when they were called, and return how many they
    changed. Each job's history names the `actor`, which is this node's name unless one is given.
    """

    async def retry(
        self,
        *,
        all: bool = False,
        actor: str | None = None,
        later: Later | None = None,
        new_keys: bool = False,
        from_step: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> RetryCount:
        """Retry jobs as `handle.retry()` does. One that refuses is left, and counted in the result's `refused`.

        `from_step` applies to jobs that succeeded only if `id` or `state` names them.
        """
        bulk = await self._bulk("retry", filters, all, actor, retry=retry_options(later, new_keys, from_step))
        return RetryCount(await self._run(bulk), bulk.refused)

    async def preview_retry(
        self, job_id: UUID | str, *, later: Later | None = None, new_keys: bool = False, from_step: str | None = None
    ) -> RetryPlan:
        """As `handle.preview_retry()`."""
        return await retrying.preview(self._node(), check.job_id_of(job_id), retry_options(later, new_keys, from_step))

    async def resolve(
        self,
        job_id: UUID | str,
        step: str,
        result: object = retrying.NO_RESULT,
        *,
        no_effect: bool = False,
        later: Later | None = None,
        actor: str | None = None,
    ) -> None:
        """As `handle.resolve()`."""
        actor = check.optional_key(actor, "actor")
        await retrying.resolve(self._node(), check.job_id_of(job_id), step, result, no_effect, later, actor)

    async def cancel(
        self,
        *,
        all: bool = False,
        actor: str | None = None,
        reason: str | None = None,
        compensate: bool = True,
        **filters: Unpack[JobFilter],
    ) -> int:
        """Cancel jobs that have not ended, as `handle.cancel()` does."""
        undo = check.flag(compensate, "compensate")
        return await self._run(await self._bulk("cancel", filters, all, actor, check.reason_of(reason), undo))

    async def run_now(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """End delays, sleeps and the pauses before retries and polls. Waits for events and children go on."""
        return await self._run(await self._bulk("run_now", filters, all, actor))

    async def accept_changes(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """Let held jobs run the steps that a deploy has added behind them, and forget those that it has removed."""
        return await self._run(await self._bulk("accept_changes", filters, all, actor))

    async def delete(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """Delete jobs with their steps, and free their idempotency keys.

        A live job is first cancelled and undone. If that takes more than a few seconds, or a compensation fails, it
        stays and is not counted. So does an ended child whose parent may yet run or be retried,
        unless `id` names it.
        """
        return await self._run(await self._bulk("delete", filters, all, actor, "it is being deleted"))

    async def _bulk(
        self,
        action: Action,
        filters: Mapping[str, object],
        everything: bool,
        actor: str | None,
        reason: str | None = None,
        compensate: bool = True,
        retry: Mapping[str, object] | None = None,
    ) -> BulkAction:
        node, given = self._node(), checked(filters)
        refuse_blanks(filters)
        if not check.flag(everything, "all") and not given:
            raise InvalidArgument(f"{action} needs a filter, such as id= or state=; to mean every job, pass all=True")
        actor = node.context.node_name if actor is None else check.key_of(actor, "actor")
        began = await self.now()
        just_after = began + timedelta(microseconds=1)
        states, options = ACTS_ON[action], dict(retry or {})
        if "from_step" in options and given.keys() & {"id", "state"}:
            states += (JobState.SUCCEEDED,)
        if not given.keys() & {"id", "parent"}:
            options["by_filter"] = True
        chosen = given | {
            "state": [state for state in given.get("state", JobState) if state in states],
            "created_before": min(given.get("created_before", just_after), just_after),
        }
        return BulkAction(node.store, action, chosen, began, actor, reason, compensate, options)

    async def _run(self, bulk: BulkAction) -> int:
        count = await bulk.run(self._node().settings.statement_timeout)
        filters = json.dumps(bulk.filters, default=str)
        logger.info("%s of %d jobs by %r, matching %.500s", bulk.action, count, bulk.actor, filters)
        return count
