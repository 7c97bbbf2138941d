"""Payloads from the command line and from JSON Lines files."""

import io
import sys
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from bikesched import Bikesched, InvalidArgument, MissingKey
from bikesched._app.internal import payload_type_of
from bikesched._cli.target import Target
from bikesched._codec.keyring import ENCRYPTED, key_id_of
from bikesched._codec.written_json import load_written


class Verbatim:
    """A serializer for text that is JSON already. Parsed and written again, 0.10 would reach a Decimal as 0.1."""

    def dump(self, value: str, annotation: Any) -> str:
        return value

    def load(self, text: str, annotation: Any) -> str:
        if text.startswith(ENCRYPTED):
            raise MissingKey(key_id_of(text))
        return text


class Producer:
    """A client that stores JSON as it was typed, or with `--app` as that application would."""

    def __init__(self, target: Target, job: str | None = None) -> None:
        self.bikesched: Bikesched = target.client(Verbatim())
        self._verbatim = target.app is None
        self._type = Any if job is None else payload_type_of(self.bikesched, job)

    def payload(self, text: str, job: str | None = None) -> object:
        """`job` names the job that it is for, if that is not the producer's own."""
        parse(text)
        annotation = self._type if job is None else payload_type_of(self.bikesched, job)
        return text.strip() if self._verbatim else load_written(text, annotation)


def parse(text: str) -> Any:
    """Parse JSON with the same parser that reads handlers' payloads."""
    try:
        return from_json(text.encode())
    except ValueError as error:
        raise InvalidArgument(f"the payload is not JSON: {str(error).replace('line 1 column', 'column')}") from None


def bad_line(number: int, problem: object) -> InvalidArgument:
    return InvalidArgument(f"line {number}: {problem}. Nothing was scheduled")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The path `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise bad_line(error.object.count(b"\n", 0, error.start) + 1, "this is not UTF-8; save it as that") from None
    lines = [(number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    first = lines[0][1].strip() if lines else ""
    # An array on one line is valid JSON Lines too, but in a .json file it was not meant as a single job.
    if first == "[" or (first.startswith("[") and len(lines) == 1 and path.suffix == ".json"):
        raise bad_line(lines[0][0], "this is a JSON array; put each payload on a line of its own, as `jq -c .[]` does")
    return lines
