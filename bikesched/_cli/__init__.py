"""The `bikesched` command. `app` lists the commands, which are in `commands`."""

import io
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from bikesched import MissingExtra


def main(arguments: Sequence[str] | None = None) -> None:
    if not all(map(find_spec, ("typer", "rich"))):
        sys.exit(str(MissingExtra("The command line", "cli")))
    from bikesched._cli.app import run

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # stored text may not fit the locale
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))
