"""The actions of `bikesched.admin`."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple, Unpack
from uuid import UUID, uuid4

from bikesched._app import retrying
from bikesched._app.admin.filters import JobFilter, checked, refuse_blanks, trimmed
from bikesched._app.admin.paging import MAX_PAGE
from bikesched._app.admin.producing import AdminProducing
from bikesched._app.admin.reencrypting import reencrypt
from bikesched._base import arguments as check
from bikesched._base.arguments import Key
from bikesched._base.errors import InvalidArgument
from bikesched._model.admin import (
    ACTS_ON,
    Action,
)
from bikesched._model.audit import Call, DeleteCount, Selection
from bikesched._model.info import JobState
from bikesched._model.reencryption import Reencryption
from bikesched._model.retry_plan import Later, RetryCount, RetryPlan, retry_options
from bikesched._model.shared_limits import Limit
from bikesched._store.admin import Filters
from bikesched._store.admin_limits import resume_limit
from bikesched._store.audit import record_action
from bikesched._store.bulk_actions import BulkAction
from bikesched._store.selections import select_jobs, selected_ids, selection_head

logger = logging.getLogger("bikesched")


class _Target(NamedTuple):
    """The arguments by which an action's jobs are chosen."""

    filters: Mapping[str, object]
    everything: bool
    selection: UUID | str | None
    token: Key | None


class _Outcome(NamedTuple):
    changed: int
    refused: int
    pending: int


class Admin(AdminProducing):
    """What `bikesched.admin` is. The web UI and the command line are built on it.

    The methods that change jobs take the keywords of `JobFilter`, and need one of them or `all=True`.
    They work in batches, oldest first, on the jobs that existed when they were called, and return how many they
    changed. Each job's history names the `actor`, which is this node's name unless one is given.

    Given the id of a `selection` instead of filters, they change only the jobs that `select` counted. Calls with the
    same `selection`, or the same `token`, count as one: together they change each job once, and return the same count.
    """

    async def select(
        self,
        action: Action,
        *,
        all: bool = False,
        limit: int | None = None,
        compensate: bool = True,
        later: Later | None = None,
        new_keys: bool = False,
        from_step: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> Selection:
        """Count and remember the jobs that an action would change now, for a person to confirm. It changes none.

        `compensate`, `later`, `new_keys` and `from_step` are those that the action will be given. With `limit`, it
        looks at no more than that many of the oldest matching jobs, which is quick however many there are.
        """
        if action not in ACTS_ON:
            raise InvalidArgument(f"action must be one of {', '.join(ACTS_ON)}, not {action!r:.50}")
        return await self._select(
            uuid4(),
            action,
            _given(action, filters, all),
            check.flag(compensate, "compensate"),
            retry_options(later, new_keys, from_step),
            None if limit is None else check.integer(limit, "limit", 1, MAX_PAGE),
        )

    async def retry(
        self,
        *,
        all: bool = False,
        selection: UUID | str | None = None,
        token: Key | None = None,
        actor: str | None = None,
        later: Later | None = None,
        new_keys: bool = False,
        from_step: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> RetryCount:
        """Retry jobs as `handle.retry()` does. One that refuses is left, and counted in the result's `refused`.

        `from_step` applies to jobs that succeeded only if `id` or `state` names them.
        """
        options = retry_options(later, new_keys, from_step)
        outcome = await self._act("retry", _Target(filters, all, selection, token), actor, retry=options)
        return RetryCount(outcome.changed, outcome.refused)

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
        token: Key | None = None,
    ) -> None:
        """As `handle.resolve()`."""
        node, job_id = self._node(), check.job_id_of(job_id)
        call = Call.of(actor, node.context.node_name, token, "resolve", job_id, step, result, no_effect)
        await retrying.resolve(node, job_id, step, result, no_effect, later, call)

    async def cancel(
        self,
        *,
        all: bool = False,
        selection: UUID | str | None = None,
        token: Key | None = None,
        actor: str | None = None,
        reason: str | None = None,
        compensate: bool = True,
        **filters: Unpack[JobFilter],
    ) -> int:
        """Cancel jobs that have not ended, as `handle.cancel()` does."""
        undo = check.flag(compensate, "compensate")
        target = _Target(filters, all, selection, token)
        return (await self._act("cancel", target, actor, check.reason_of(reason), undo)).changed

    async def resume_limit(self, name: Limit | str, *, key: Key | None = None, actor: str | None = None) -> bool:
        """End the pause that a `RetryAfter` has put on a limit, or on that key's copy. Returns whether it had one.

        Raises `InvalidArgument` for a name that no limit has.
        """
        declared = isinstance(name, Limit)
        if isinstance(name, Limit):
            key = name.key if key is None else key
            name = name.name
        node, name, key = self._node(), check.name_of(trimmed(name), "name"), check.optional_key(key, "key")
        call = Call.of(actor, node.context.node_name, None, "limit", "resume", name)
        if resumed := await resume_limit(node.store, name, key):
            await record_action(node.store, call, "resume", "limit", name, {"key": key})
        elif resumed is None and not declared:
            raise InvalidArgument(
                f"no limit is named {name!r}: no running node declares a Limit of that name, and none is in use"
            )
        return bool(resumed)

    async def run_now(
        self,
        *,
        all: bool = False,
        selection: UUID | str | None = None,
        token: Key | None = None,
        actor: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> int:
        """End delays, sleeps and the pauses before retries and polls. Waits for events and children go on."""
        return (await self._act("run_now", _Target(filters, all, selection, token), actor)).changed

    async def accept_changes(
        self,
        *,
        all: bool = False,
        selection: UUID | str | None = None,
        token: Key | None = None,
        actor: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> int:
        """Let held jobs run the steps that a deploy has added behind them, and forget those that it has removed."""
        return (await self._act("accept_changes", _Target(filters, all, selection, token), actor)).changed

    async def delete(
        self,
        *,
        all: bool = False,
        selection: UUID | str | None = None,
        token: Key | None = None,
        actor: str | None = None,
        **filters: Unpack[JobFilter],
    ) -> DeleteCount:
        """Delete jobs with their steps, and free their idempotency keys.

        A live job is first cancelled and undone. If that takes more than a few seconds it goes afterwards, and is
        counted in the result's `pending`. It stays if a compensation fails. So does a child whose parent stays and may
        yet run or be retried.
        """
        outcome = await self._act("delete", _Target(filters, all, selection, token), actor, "it is being deleted")
        return DeleteCount(outcome.changed, outcome.pending)

    async def reencrypt(self) -> Reencryption:
        """Encrypt all that is stored with the first key of `Encrypted`. Once the result is `done`, the others can go.

        It works in short batches beside running jobs, and waits for no lock. If it is interrupted or leaves something,
        call it again: what it has rewritten stays.
        """
        return await reencrypt(self._node())

    async def _act(
        self,
        action: Action,
        target: _Target,
        actor: str | None,
        reason: str | None = None,
        compensate: bool = True,
        retry: Mapping[str, object] = {},
    ) -> _Outcome:
        node, refused = self._node(), 0
        refuse_blanks(target.filters)
        if target.selection is not None:
            if checked(target.filters) or target.everything or target.token is not None:
                raise InvalidArgument("selection goes with no filter, all or token: it has its own jobs")
            call = Call.of(actor, node.context.node_name)._replace(id=check.job_id_of(target.selection, "selection"))
        else:
            given = _given(action, target.filters, target.everything)
            call = Call.of(actor, node.context.node_name, target.token, action, given.get("id"))
            if target.token is not None:
                refused = (await self._select(call.id, action, given, compensate, retry)).refused
        if target.selection is None and target.token is None:
            began, selected = await self.now(), None
            chosen = _existing_at(began, _narrowed(action, given, retry))
        else:
            given, began = await self._selected_by(call.id, action)
            chosen, selected = _narrowed(action, given, retry), selected_ids(node.store, call.id)
        bulk = BulkAction(node.store, action, chosen, given, began, call, reason, compensate, _options(given, retry))
        count = await bulk.run(node.settings.statement_timeout, selected)
        logger.info("%s of %d jobs by %r, matching %.500s", action, count, call.actor, json.dumps(given, default=str))
        return _Outcome(count, refused + bulk.refused, bulk.pending)

    async def _select(
        self,
        selection_id: UUID,
        action: Action,
        given: Filters,
        compensate: bool,
        retry: Mapping[str, object],
        limit: int | None = None,
    ) -> Selection:
        chosen = _existing_at(await self.now(), _narrowed(action, given, retry))
        rest = None
        if limit is not None:
            ids, rest = await self._store.find_ids(chosen, limit, None)
            chosen = {**chosen, "id": ids}
        selection = await select_jobs(
            self._node().store, selection_id, action, chosen, given, compensate, _options(given, retry)
        )
        return replace(selection, partial=rest is not None)

    async def _selected_by(self, selection_id: UUID, action: Action) -> tuple[Filters, datetime]:
        """The filters of a stored selection, and its time."""
        if (head := await selection_head(self._node().store, selection_id)) is None:
            raise InvalidArgument("selection is unknown, or over a day old. Choose the jobs again")
        if head["action"] != action:
            raise InvalidArgument(f"selection was made for {head['action']}, not for {action}")
        return json.loads(head["filter"]), head["at"]


def _given(action: Action, filters: Mapping[str, object], everything: bool) -> Filters:
    given = checked(filters)
    if not check.flag(everything, "all") and not given:
        raise InvalidArgument(f"{action} needs a filter, such as id= or state=; to mean every job, pass all=True")
    return given


def _narrowed(action: Action, given: Filters, retry: Mapping[str, object]) -> Filters:
    """The filters with only the states that the action applies to."""
    states = ACTS_ON[action]
    if "from_step" in retry and given.keys() & {"id", "state"}:
        states += (JobState.SUCCEEDED,)
    return {**given, "state": [state for state in given.get("state", JobState) if state in states]}


def _existing_at(moment: datetime, filters: Filters) -> Filters:
    just_after = moment + timedelta(microseconds=1)
    return {**filters, "created_before": min(filters.get("created_before", just_after), just_after)}


def _options(given: Filters, retry: Mapping[str, object]) -> Mapping[str, object]:
    return retry if given.keys() & {"id", "parent"} else {**retry, "by_filter": True}
