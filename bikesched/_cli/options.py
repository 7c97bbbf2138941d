"""Options that several commands share, and the parsers of their values."""

import getpass
import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from bikesched import InvalidArgument
from bikesched._base.times import parse_duration, parse_time

JobName = Annotated[str | None, typer.Option(metavar="JOB", help="Of this name.")]
Limit = Annotated[int, typer.Option(help="How many to show.")]
After = Annotated[str | None, typer.Option(metavar="CURSOR", help="Continue from an earlier page.")]


def duration_option(summary: str) -> Any:
    return _parsed_option(parse_duration, "DURATION", summary)


def time_option(summary: str, past: bool = False) -> Any:
    return _parsed_option(partial(parse_time, past=past), "TIME", summary)


def split_commas(lists: list[str] | None) -> list[str] | None:
    """The values of an option that may be repeated, or list several with commas."""
    return [name.strip() for names in lists for name in names.split(",")] if lists else None


def current_user() -> str:
    """The name that a job's history shows for a change made by a command."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


def _parsed_option(parse: Callable[[str], object], metavar: str, summary: str) -> Any:
    def parser(text: str) -> object:
        try:
            return parse(text)
        except InvalidArgument as error:
            raise typer.BadParameter(str(error)) from None  # typer adds the option's name

    return typer.Option(parser=parser, metavar=metavar, help=summary)
