"""Tables for people and JSON for scripts. Stored text is shown as it is: never as markup, nor as terminal escapes."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bikesched import Page

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

# Control characters, lone surrogates, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_PIPE_WIDTH = 10_000
_COLOURS = {
    "green": ("succeeded", "ok", "active", "alive"),
    "cyan": ("running",),
    "yellow": ("waiting", "paused", "warning", "dormant", "timed_out"),
    "red": ("failed", "compensation_failed", "problem", "dead"),
    "bright_black": ("cancelled",),
}


def printable(text: str, lines: bool = False) -> str:
    """Escape the characters that a terminal would interpret."""
    kept = "\n" if lines else ""
    return _UNPRINTABLE.sub(lambda found: kept if found[0] == kept else ascii(found[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    """Lines are not wrapped in a pipe, so that grep finds whole rows."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(message: str, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(printable(message), style), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def plain(value: object) -> Any:
    return to_jsonable_python(value, inf_nan_mode="strings")  # JSON has no NaN


def print_result(as_json: bool, value: object, message: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(message)


def cell(value: object) -> Text:
    match value:
        case Text():
            return value
        case None:
            return Text("")
        case datetime():
            return Text(f"{value.astimezone():%Y-%m-%d %H:%M:%S %Z}")
        case timedelta():
            return Text(str(timedelta(seconds=round(value.total_seconds()))))
        case int():
            return Text(f"{value:,}")
        case tuple() | list():
            return Text(", ").join(map(cell, value))
    return Text(printable(str(value)))


def status(word: str) -> Text:
    return Text(printable(word), next((colour for colour, words in _COLOURS.items() if word in words), ""))


def shortened(value: object, length: int = 80) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= length else text[: length - 3] + "..."


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], hide_empty: bool = True) -> Table:
    cells = [[cell(_brief(value) if isinstance(value, datetime) else value) for value in row] for row in rows]
    shown = [n for n in range(len(headings)) if not hide_empty or any(row[n] for row in cells)]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for n in shown:
        result.add_column(headings[n], overflow="fold", no_wrap=headings[n] in ("Id", "State"))
    for row in cells:
        result.add_row(*(row[n] for n in shown))
    return result


def _brief(moment: datetime) -> str:
    local = moment.astimezone()
    return f"{local:%H:%M:%S}" if local.date() == date.today() else f"{local:%Y-%m-%d %H:%M}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str = "") -> None:
    built = table(headings, rows)
    console().print(built if built.rows else if_empty)


def print_page(
    page: Page[object], as_json: bool, headings: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str
) -> None:
    if as_json:
        print_json(page)
        return
    print_table(headings, rows, if_empty)
    if page.next is not None:
        say(f"For more: --after {shlex.quote(page.next)}", "dim", stderr=True)


def print_fields(fields: Mapping[str, object]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in fields.items():
        if text := cell(value):
            grid.add_row(name, text)
    console().print(grid)
