"""Rewriting one stored field, so that all the values in it are encrypted with the first key."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal

from bikesched._base.errors import ErrorInfo, MissingKey
from bikesched._codec.concealing import MARK, Concealer, with_dumped
from bikesched._codec.differences import Fault
from bikesched._codec.encryption import reencrypted
from bikesched._codec.keyring import ENCRYPTED, Keyring
from bikesched._codec.step_values import visit_step_result

FieldForm = Literal["value", "step", "items", "error", "line", "reason", "note", "progress", "divergence", "outcomes"]


class Rewriter:
    """A value that it cannot read stays as it is.

    Attributes:
        old_values: How many values it has moved from another key, as opposed to those that were unencrypted.
        unreadable: How many it has left as they are.
        missing_keys: The ids of the keys that it lacked for those.
    """

    def __init__(self, keyring: Keyring, texts: Concealer) -> None:
        self.old_values = self.unreadable = 0
        self.missing_keys: set[str] = set()
        self._keyring = keyring
        self._texts = texts

    def field(self, form: FieldForm, stored: str, context: Sequence[str]) -> str:
        """Returns `stored` itself if there is nothing to change. bikesched_value_columns has the forms and contexts."""
        match form:
            case "value":
                return self.value(stored)
            case "step":
                kind, name, state = context
                return visit_step_result(kind, name, state, stored, self)
            case "reason":
                return self.reason(stored)
            case "note":  # that of a retry is bikesched's own, and names only a step
                return stored if context[0] in ("retry", "resolve") else self.reason(stored)
            case "line":
                return self.reason(stored, stored.partition(": ")[0])
            case "divergence":
                return self._divergence(stored)
        parsed = json.loads(stored)
        rewritten = self._json(form, parsed, context)
        return stored if rewritten == parsed else json.dumps(rewritten, ensure_ascii=False)

    def value(self, text: str) -> str:
        try:
            rewritten = reencrypted(text, self._keyring)
        except (MissingKey, Fault, ValueError) as error:
            self.unreadable += 1
            if isinstance(error, MissingKey):
                self.missing_keys.add(error.key_id)
            return text
        self.old_values += rewritten is not text and text.startswith(ENCRYPTED)
        return rewritten

    def reason(self, text: str, headline: str = "") -> str:
        return with_dumped(text, self.value) if MARK in text else self._texts.conceal(text, headline)

    def error(self, error: Mapping[str, str], steps: Sequence[str] = ()) -> Mapping[str, str]:
        if any(MARK in text for text in error.values()):
            return {field: with_dumped(text, self.value) for field, text in error.items()}
        concealed = asdict(self._texts.conceal_error(ErrorInfo(**error), steps))
        return {field: concealed[field] for field in error}

    def _json(self, form: FieldForm, parsed: Any, context: Sequence[str]) -> object:
        if form == "error":
            return self.error(parsed, context)
        if form == "items":
            return [self.value(text) for text in parsed]
        if form == "outcomes":
            return [self._outcome(outcome) for outcome in parsed]
        if MARK in (parsed["message"] or ""):
            return {**parsed, "message": with_dumped(parsed["message"], self.value)}
        return json.loads(self._texts.conceal_progress(parsed))

    def _divergence(self, text: str) -> str:
        return with_dumped(text, self.value) if MARK in text else self._texts.conceal_divergence(text)

    def _outcome(self, outcome: dict[str, Any]) -> dict[str, Any]:
        rewrites: dict[str, Any] = {
            "error": self.error, "reason": self.reason, "payload": self.value, "divergence": self._divergence
        }  # fmt: skip
        return {name: rewrites[name](part) if name in rewrites else part for name, part in outcome.items()}
