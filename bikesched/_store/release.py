"""The SQL that this release ships. docs/architecture.md has the rules for changing it."""

from __future__ import annotations

import re
import tomllib
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

SQL: Traversable = files(__package__) / "sql"


class StepKind(StrEnum):
    """How a migration's file is run. It is the part of the file's name between the first dot and `.sql`."""

    TRANSACTION = ""
    INDEX = "index"  # one CREATE INDEX or DROP INDEX, which is made concurrent
    BATCHES = "batches"  # a query that takes a cursor as $1 and returns the next one, with NULL at both ends
    WITH_FUNCTIONS = "with_functions"  # in the last transaction, just before the functions are replaced


@dataclass(frozen=True, slots=True)
class MigrationStep:
    version: int
    name: str
    kind: StepKind
    sql: str


@dataclass(frozen=True, slots=True)
class Release:
    version: int
    oldest_client: int

    def steps_after(self, installed: int) -> list[MigrationStep]:
        """The migration steps that a schema of that version lacks, in order."""
        steps = []
        for folder in _sorted(SQL / "migrations"):
            for file in _sorted(folder) if (version := int(folder.name[:4])) > installed else ():
                kind = StepKind(file.name.removesuffix(".sql").partition(".")[2])
                steps.append(MigrationStep(version, f"{folder.name}/{file.name}", kind, file.read_text("utf-8")))
        return steps


@cache
def release() -> Release:
    return Release(**tomllib.loads(read_sql("version.toml")))


def read_sql(path: str) -> str:
    return SQL.joinpath(*path.split("/")).read_text("utf-8")


def table_definitions() -> str:
    return _joined("tables", first="jobs.sql")


def table_names() -> list[str]:
    return re.findall(r"^CREATE TABLE (\w+)", table_definitions(), re.MULTILINE)


def function_definitions() -> str:
    return _joined("functions", first="common.sql")


def _joined(folder: str, first: str) -> str:
    """All files of the folder, beginning with the one that the others build on."""
    topics = sorted(_sorted(SQL / folder), key=lambda file: file.name != first)
    return "\n".join(file.read_text("utf-8") for file in topics)


def _sorted(folder: Traversable) -> list[Traversable]:
    return sorted(folder.iterdir(), key=lambda entry: entry.name)
