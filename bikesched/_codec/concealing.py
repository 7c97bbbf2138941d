"""Errors, reasons and progress, which pass through a serializer of the user's own.

A concealed text is `<headline><MARK><what the serializer made of the text>`. The headline is plain, and holds only
types and the names of steps. It is the first line of an error's message, so SQL groups and filters errors by it.
"""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from bikesched._base.errors import ErrorInfo, SerializationError
from bikesched._base.odd_exceptions import attribute
from bikesched._codec.keyring import ENCRYPTED, key_id_of

MARK = "\n$concealed:"  # functions/secrets.sql spells this too
MISUSES = ("SerializationError", "UsageError")  # a step's error of these types fails the job even if it is caught

_NAME = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# The start of the messages that bikesched words itself, as far as it can hold no value of the user's.
_OWN_WORDS = {
    "StepFailed": re.compile(rf"step {_NAME} failed: \w+"),
    "WaitTimeout": re.compile(rf"wait {_NAME} timed out"),
    "CompensationFailed": re.compile(rf"step {_NAME}"),
    "CutShort": re.compile("it was cancelled while it ran"),
    "TimeoutError": re.compile(rf"(?:step {_NAME} passed its timeout of|the run passed its run_timeout after) \S+ s"),
}
_UP_TO_ERROR_TYPE = re.compile(r".*?raises \w+", re.DOTALL)


class TextCodec(Protocol):
    def dump(self, value: object, what: str) -> str: ...
    def load(self, text: str, what: str) -> Any: ...


class Concealer:
    """Nothing here raises: a text that cannot be stored or read is replaced by a note that says so.

    Attributes:
        conceals: False with the default serializer, which leaves these texts plain.
    """

    def __init__(self, codec: TextCodec | None) -> None:
        self.conceals = codec is not None
        self._codec = codec

    def conceal(self, text: str, headline: str = "") -> str:
        if self._codec is None:
            return text.replace(MARK, MARK.replace("$", " $"))  # or it would be taken for a concealed one
        if text == headline:
            return text
        try:
            return f"{headline}{MARK}{self._codec.dump(text, 'the text')}"
        except SerializationError:
            return _noted(headline, "the serializer refused the text")

    def reveal(self, stored: str, with_note: bool = True) -> str:
        headline, mark, dumped = stored.partition(MARK)
        if not mark:
            return stored
        if self._codec is not None:
            with suppress(SerializationError):
                return str(self._codec.load(dumped, "the text"))
        return _noted(headline, unreadable_note(dumped)) if with_note else headline

    def conceal_reason(self, reason: str | None) -> str | None:
        return reason and self.conceal(reason)

    def reveal_reason(self, stored: str | None) -> str | None:
        return stored and self.reveal(stored)

    def conceal_divergence(self, divergence: str) -> str:
        return self.conceal(divergence, _divergence_headline(divergence))

    def conceal_error(self, error: ErrorInfo, steps: Iterable[str] = ()) -> ErrorInfo:
        """`steps` are those in which it happened. The traceback is concealed apart, since some copies drop it."""
        message = self.conceal(error.message, _headline(error, steps))
        return ErrorInfo(error.type, message, self.conceal(error.traceback))

    def reveal_error(self, stored: Mapping[str, str]) -> ErrorInfo:
        trace = self.reveal(stored.get("traceback", ""), with_note=False)
        return ErrorInfo(stored["type"], self.reveal(stored["message"]), trace)

    def reveal_optional_error(self, stored: Mapping[str, str] | None) -> ErrorInfo | None:
        return None if stored is None else self.reveal_error(stored)

    def reveal_line(self, line: str) -> str:
        """Takes `Type: message`."""
        kind, _, message = line.partition(": ")
        return str(ErrorInfo(kind, self.reveal(message))) if MARK in message else line

    def conceal_progress(self, report: Mapping[str, object]) -> str:
        """The stored JSON. A concealed report is the message of an empty one."""
        if self.conceals:
            return json.dumps({"done": 0, "total": None, "message": self.conceal(json.dumps(report))})
        return json.dumps({**report, "message": self.conceal_reason(report["message"])})  # type: ignore[arg-type]

    def reveal_progress(self, stored: dict[str, Any] | None) -> object:
        if stored is None or MARK not in (stored["message"] or ""):
            return stored
        text = self.reveal(stored["message"])
        with suppress(ValueError):
            return json.loads(text)
        return {**stored, "message": text}

    def logged(self, error: ErrorInfo) -> str:
        """`Type: message`, as far as a log may have it."""
        return str(ErrorInfo(error.type, _headline(error, ())) if self.conceals else error)

    def logged_trace(self, error: ErrorInfo, exception: BaseException | None) -> str:
        if not self.conceals:
            return error.traceback
        frames = traceback.walk_tb(None if exception is None else attribute(exception, "__traceback__"))
        return places((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)

    def logged_divergence(self, divergence: str) -> str:
        return _divergence_headline(divergence) if self.conceals else divergence


def places(frames: Iterable[tuple[str, int | None, str]]) -> str:
    """A stack without its lines of source, which may spell out a value."""
    return "\n".join(f'  File "{file}", line {line}, in {function}' for file, line, function in frames)


def unreadable_note(dumped: str) -> str:
    if dumped.startswith(ENCRYPTED):
        return f"encrypted with the key {key_id_of(dumped)}"
    return "reading this needs the serializer that stored it"


def with_dumped(stored: str, change: Callable[[str], str]) -> str:
    """A concealed text with its serializer's part changed. Any other text stays as it is."""
    headline, mark, dumped = stored.partition(MARK)
    return headline + mark + change(dumped) if mark else stored


def _headline(error: ErrorInfo, steps: Iterable[str]) -> str:
    if (pattern := _OWN_WORDS.get(error.type)) and (own := pattern.match(error.message)):
        return own[0]
    return ", ".join(f"in step '{name}'" for name in sorted(steps)[:10])


def _divergence_headline(divergence: str) -> str:
    return found[0] if (found := _UP_TO_ERROR_TYPE.match(divergence)) else divergence


def _noted(headline: str, note: str) -> str:
    return f"{headline} [{note}]".lstrip()
