"""The templates, and how they format numbers, times and values. All that they print is escaped."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from bikesched import JobState
from bikesched._app.internal import ACTS_ON, EXACT_UP_TO
from bikesched._base.wording import plural

LONGEST_VALUE = 20_000

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))

# The parts of an error message that quote data. pydantic, SQLAlchemy and asyncpg keep it on one line.
_DATA_IN_A_LINE = re.compile(r"(input_value=|\[parameters: |for query argument \$\d+: ).*")
# PostgreSQL keeps its line breaks, so it may reach up to SQLAlchemy's statement or the next exception.
_DATA_IN_LINES = re.compile(
    r"(Failing row contains |Key \([^=\n]{0,500}\)=|invalid input (?:syntax for type|value for enum) [^:\n]{0,200}: )"
    r".*?(?=\n\[SQL: |\n\nThe above exception |\n\nDuring handling |\Z)",
    re.DOTALL,
)


def number(count: int) -> str:
    return f"{count:,}"


def estimate(count: int) -> str:
    """A count above the limit for exact counts is an estimate, so show only its first two digits."""
    return number(count) if count <= EXACT_UP_TO else f"about {round(count, 2 - len(str(count))):,}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    unit, size = next(pair for pair in _UNITS if seconds >= pair[1])
    amount = seconds / size
    return f"{round(amount, 1):g} {unit}" if amount < 10 else f"{amount:,.0f} {unit}"


def relative(moment: datetime, now: datetime) -> str:
    seconds = int((moment - now).total_seconds())
    return "just now" if not seconds else f"in {duration(seconds)}" if seconds > 0 else f"{duration(-seconds)} ago"


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def pretty(text: str) -> str:
    if len(text) > LONGEST_VALUE:
        return f"{text[:LONGEST_VALUE]}\n… and {len(text) - LONGEST_VALUE:,} more characters"
    with suppress(ValueError, RecursionError):  # a serializer of the user's own need not write JSON
        indented = json.dumps(json.loads(text, parse_float=_exact_float), indent=2, ensure_ascii=False)
        indented.encode()  # refuses a lone surrogate, which then stays escaped
        return indented
    return text


def _exact_float(digits: str) -> float:
    """Indenting must not change a number, such as an amount with more digits than a float holds."""
    if repr(value := float(digits)) != digits:
        raise ValueError(digits)
    return value


def redacted(error: object, show_payloads: bool) -> str:
    """An error's text, which must not give away a payload that is hidden."""
    if show_payloads:
        return str(error)
    return _DATA_IN_A_LINE.sub(r"\1(hidden)", _DATA_IN_LINES.sub(r"\1(hidden)", str(error)))


def words(identifier: str) -> str:
    return identifier.replace("_", " ")


def step_name(name: str) -> str:
    """Without the prefix of the steps that bikesched adds itself."""
    return re.sub(r"^bikesched:(unwind:)?(undo:)?(result-\d+:)?", "", name)


TEMPLATES = Environment(
    loader=PackageLoader("bikesched.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals.update(STATES=list(JobState), ACTS_ON=ACTS_ON)
TEMPLATES.filters.update(
    {fn.__name__: fn for fn in (number, estimate, plural, duration, relative, utc, pretty, redacted, words, step_name)}
)
