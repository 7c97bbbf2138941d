"""What the handlers did in the outside world, in a file that both releases append to."""

import json
import os
from pathlib import Path
from typing import NamedTuple

RELEASE = os.environ.get("UPGRADE_RELEASE", "new")  # "old" in the processes that run 0.1


class Call(NamedTuple):
    release: str
    case: str
    name: str
    key: str | None


def folder():
    return Path(os.environ["UPGRADE_FOLDER"])


def record(case, name, key):
    with (folder() / "ledger").open("a") as file:
        file.write(json.dumps(Call(RELEASE, case, name, key)) + "\n")


def calls(case, release):
    path = folder() / "ledger"
    entries = [Call(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return [call for call in entries if (call.case, call.release) == (case, release)]
