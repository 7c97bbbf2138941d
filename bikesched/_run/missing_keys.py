"""Finding out, before a handler gets a value, that this node lacks the key to it."""

from __future__ import annotations

import json
from collections.abc import Mapping

from bikesched._codec.concealing import with_dumped
from bikesched._codec.keyring import ENCRYPTED
from bikesched._codec.serialization import Codecs
from bikesched._codec.step_values import visit_step_result
from bikesched._run.step import Step
from bikesched._store.dispatch import ClaimedJob


def key_missing_for_claim(codecs: Codecs, claim: ClaimedJob) -> str | None:
    """The id of a key that the job's payload or error needs."""
    if (key := codecs.missing_key(claim["payload"])) or claim["fate"] is None:
        return key
    search = _Search(codecs)
    search.error(json.loads(claim["fate"])["error"] or {})
    return search.missing


def key_missing_for_step(codecs: Codecs, step: Step) -> str | None:
    """The id of a key that the step's stored result or error needs."""
    if ENCRYPTED not in (step.result or "") and ENCRYPTED not in (step.error or ""):
        return None
    search = _Search(codecs)
    if step.result is not None:
        visit_step_result(step.kind, step.name, step.state, step.result, search)
    if step.error is not None:
        search.error(json.loads(step.error))
    return search.missing


class _Search:
    """It looks only where ciphertexts are stored, so a user's text that resembles one holds up no job."""

    def __init__(self, codecs: Codecs) -> None:
        self.missing: str | None = None
        self._codecs = codecs

    def value(self, text: str) -> str:
        self.missing = self.missing or self._codecs.missing_key(text)
        return text

    def reason(self, text: str) -> str:
        return with_dumped(text, self.value)

    def error(self, error: Mapping[str, str]) -> Mapping[str, str]:
        return {field: self.reason(text) for field, text in error.items()}
