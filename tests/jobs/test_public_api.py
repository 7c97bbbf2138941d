"""The names that the package exports, and what a user's type checker makes of them."""

import inspect
import subprocess
import sys

import bikesched
from tests.support.processes import PROJECT


def test_all_lists_exactly_the_public_names():
    public = {name for name, value in vars(bikesched).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert sorted(bikesched.__all__) == sorted(public)


def test_every_exported_error_derives_from_the_base():
    errors = [value for value in vars(bikesched).values() if inspect.isclass(value) and issubclass(value, Exception)]
    assert bikesched.JobFailed in errors
    assert [error for error in errors if not issubclass(error, bikesched.BikeschedError)] == []


def test_a_type_checker_sees_no_any_and_catches_wrong_payloads(request, tmp_path):
    """Under --strict, each `type: ignore` in the program fails unless there is an error for it to hide."""
    cache = request.config.cache.mkdir("mypy") if hasattr(request.config, "cache") else tmp_path
    options = ["--config-file=", "--strict", "--disallow-any-expr", "--follow-imports=silent", f"--cache-dir={cache}"]
    command = [sys.executable, "-m", "mypy", *options, "tests/jobs/typed_program.py"]
    checked = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
