from pathlib import Path

import pytest

from tests.support.databases import keywords_of

PROJECT = Path(__file__).parent / "project"

collect_ignore = ["project"]  # its tests need pytest-django, and run in a process of their own


@pytest.fixture
def environment(dsn):
    """The test's database, in libpq's variables."""
    names = {"host": "PGHOST", "port": "PGPORT", "user": "PGUSER", "password": "PGPASSWORD", "dbname": "PGDATABASE"}
    return {names[key]: value for key, value in keywords_of(dsn).items() if key in names}


@pytest.fixture
def manage(spawn, environment, tmp_path):
    """Starts manage.py from another folder than its own. `changes` is code that runs at the end of the settings."""

    def start(*arguments, changes=""):
        return spawn(PROJECT / "manage.py", *arguments, env=environment | {"CHANGES": changes}, cwd=tmp_path)

    return start
