import asyncio
import io
import json
import sys
from dataclasses import dataclass

import pytest

from bikesched._cli.app import run


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(dsn, monkeypatch, capsys):
    """Runs a command on the test's database. It uses a thread, as a process would take longer than most commands."""
    monkeypatch.setenv("BIKESCHED_DSN", dsn)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    async def invoke(*arguments, stdin=b"", terminal=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        sys.stdin.isatty = lambda: terminal
        capsys.readouterr()
        result = Result(await asyncio.to_thread(run, list(map(str, arguments))), *capsys.readouterr())
        assert "Traceback" not in result.err
        return result

    return invoke
