"""What a user's type checker makes of `Job`."""

import subprocess
import sys

from tests.support.processes import PROJECT


def test_results_are_typed_and_wrong_arguments_are_caught():
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "tests/steps/typed_usage.py"]
    checked = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout + checked.stderr
