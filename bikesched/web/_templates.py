"""The templates, and how they format numbers, times and values. All that they print is escaped."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from bikesched import JobInfo, JobState
from bikesched._app.internal import ACTS_ON, EXACT_UP_TO, short_id
from bikesched._base.wording import plural
from bikesched.web._overview import RANKINGS

LONGEST_VALUE = 20_000

_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))
_OWN_PREFIX = re.compile(
    r"^bikesched:(unwind:)?((undo(-function|-fallback)?|(function|fallback)-outcome|result-\d+|patch):)?"
)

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
    return _OWN_PREFIX.sub("", name)


def is_own_step(name: str) -> bool:
    return name.startswith("bikesched:")


def finding_an_outcome(name: str) -> bool:
    return is_own_step(name) and name.removesuffix(step_name(name)).endswith("-outcome:")


def resolvable(job: JobInfo) -> list[str]:
    """The steps that an operator can settle: with an unknown outcome, a failed compensation, or a failed function."""
    if job.state is JobState.COMPENSATION_FAILED:
        failed = {step_name(step.name) for step in job.steps if step.kind == "compensation" and step.state == "failed"}
    else:
        functions = [step for step in job.steps if step.kind in ("step", "transaction", "poll")]
        failed = {step.name for step in functions if step.state in ("failed", "timed_out")}
    return [step.name for step in job.steps if job.state.ended and (step.outcome_unknown or step.name in failed)]


def details(detail: Mapping[str, object], show_payloads: bool) -> str:
    """An audit entry's details. The text of an error filter may be part of a payload that is hidden."""

    def shown(name: str, value: object) -> str:
        if isinstance(value, Mapping):
            return details(value, show_payloads)
        if name in ("until", "created_after", "created_before"):
            with suppress(ValueError):  # a pause without an end has no time
                value = utc(datetime.fromisoformat(str(value)))
        text = " or ".join(map(str, value)) if isinstance(value, list) else value
        return f"{words(name)}: {'(hidden)' if name == 'error' and not show_payloads else text}"

    return ", ".join(shown(name, value) for name, value in detail.items() if name != "id")


TEMPLATES = Environment(
    loader=PackageLoader("bikesched.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals.update(STATES=list(JobState), ACTS_ON=ACTS_ON, RANKINGS=RANKINGS, LIVE=",".join(ACTS_ON["cancel"]))
TEMPLATES.filters.update({fn.__name__: fn for fn in (number, estimate, plural, duration, relative, utc, short_id)})
TEMPLATES.filters.update({fn.__name__: fn for fn in (pretty, redacted, words, step_name, resolvable, details)})
TEMPLATES.tests.update({fn.__name__: fn for fn in (is_own_step, finding_an_outcome)})
