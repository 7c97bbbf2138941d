"""Notices a renamed step that the mark does not cover.

Two kinds of step may have had their effect although a replay need not come to them: one that was *interrupted* before
its record, and an *incidental* one, which ran only because of an error, or raised after a step that can be undone. A
job with such a step stores the string literals of the code that ran it, in the column `at_risk`. A new step counts as a
rename if its name is made from a literal which that code lacked, while a literal that may have named the step at risk
is gone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NotRequired, TypedDict
from zlib import crc32

from pydantic_core import from_json

from bikesched._model.info import BOOKKEEPING
from bikesched._run.fingerprint import literals
from bikesched._run.step import RESERVED, Step


class Risk(TypedDict):
    """Literals are stored as digests, since one may be a secret."""

    code: list[int]  # all of the literals
    names: NotRequired[list[int]]  # those that named the steps at risk. After a crash it may have been any
    sequence: NotRequired[int]  # of an interrupted job's last record. A later record means that it has gone on


class AtRisk(TypedDict, total=False):
    interrupted: Risk
    incidental: Risk


def literal_digests(handler: object) -> list[int]:
    return sorted(map(_digest, literals(handler)))


class Renames:
    def __init__(self, handler: object, stored: str | None, steps: Iterable[Step]) -> None:
        self._handler = handler
        self._risks: AtRisk = from_json(stored) if stored else {}
        if (risk := self._risks.get("interrupted")) and _last_sequence(steps) > risk["sequence"]:
            del self._risks["interrupted"]

    def suspicion(self, name: str, went_on: bool) -> str | None:
        """Why this new step looks like a renamed one, if it does. `went_on`: the run has already done another."""
        if name.startswith(RESERVED):
            return None
        if not went_on and self._replaces(name, self._risks.get("interrupted")):
            what = "the step that the job was running when it was interrupted"
        elif self._replaces(name, self._risks.get("incidental")):
            what = "a step that raised an error, or that the job ran after one"
        else:
            return None
        return f"the handler comes to step {name!r}, which may be a new name for {what}"

    def with_risks(self, steps: Collection[Step], interrupted: list[str], incidental: list[str]) -> AtRisk:
        """What to store after a run that has put those steps at risk. An earlier risk stays while it holds."""
        risks, sequence = self._risks.copy(), _last_sequence(steps)
        if interrupted and ("interrupted" not in risks or risks["interrupted"]["sequence"] < sequence):
            risks["interrupted"] = self._risk(interrupted)
            risks["interrupted"]["sequence"] = sequence
        if incidental:
            earlier, risks["incidental"] = risks.get("incidental"), self._risk(incidental)
            if earlier is not None:
                both = {*earlier["names"], *risks["incidental"]["names"]}
                risks["incidental"] = {"code": earlier["code"], "names": sorted(both)}
        return risks

    def _risk(self, names: list[str]) -> Risk:
        found = {self._literal_of(name) for name in names}
        return {"code": literal_digests(self._handler), "names": sorted(each for each in found if each is not None)}

    def _replaces(self, name: str, risk: Risk | None) -> bool:
        if risk is None or set(risk.get("names", risk["code"])).issubset(literal_digests(self._handler)):
            return False
        return (literal := self._literal_of(name)) is not None and literal not in risk["code"]

    def _literal_of(self, name: str) -> int | None:
        """The longest of the handler's literals in the name, such as "charge-" for a name that an f-string made."""
        parts = [literal for literal in literals(self._handler) if literal in name]
        return _digest(max(sorted(parts), key=len)) if parts else None


def _digest(literal: str) -> int:
    return crc32(literal.encode(errors="replace"))


def _last_sequence(steps: Iterable[Step]) -> int:
    return max((step.sequence for step in steps if step.kind not in BOOKKEEPING), default=0)
