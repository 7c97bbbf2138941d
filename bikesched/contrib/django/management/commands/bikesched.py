"""`manage.py bikesched`: the `bikesched` command, on the project's instance."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from bikesched._app.internal import lifecycle_of
from bikesched._cli import main
from bikesched.contrib.django._instance import bikesched

APPLICATION = "bikesched.contrib.django._application:bikesched"


class Command(BaseCommand):
    help = "Run a worker, or inspect and manage jobs. See `manage.py bikesched --help`."
    requires_system_checks: Any = ()

    def run_from_argv(self, argv: list[str]) -> None:
        """All arguments are bikesched's, `--help` too, but for the two that `manage.py` has already applied."""
        applied = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        applied.add_argument("--settings")
        applied.add_argument("--pythonpath")
        _run(applied.parse_known_args(argv[2:])[1])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: object) -> None:
        """For `call_command`."""
        lifecycle = lifecycle_of(bikesched)
        config = lifecycle.config
        try:
            _run(list(args))
        except SystemExit as end:
            if end.code:
                raise CommandError(f"bikesched {' '.join(args[:1])} ended with exit code {end.code}") from None
        finally:
            lifecycle.config = config  # a command changes it to suit its options


def _run(arguments: list[str]) -> None:
    # A worker's processes must find the project as manage.py did.
    with _environment(BIKESCHED_APP=APPLICATION, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))):
        main(arguments)


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
