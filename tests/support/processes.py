"""Real Python processes that a test can watch, signal and kill."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import until

PROJECT = Path(__file__).parents[2]


class Process:
    """A process that leads its own group, with stdout and stderr together in `.output`."""

    def __init__(self, command, log, env, cwd):
        self._log = log
        with log.open("wb") as output:
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def returncode(self):
        """None while it runs; minus the signal's number if one ended it."""
        return self._popen.poll()

    async def wait_for_output(self, text, timeout=20, *, count=1):
        """Return all output once `text` has appeared `count` times. Fails at once if the process ends first."""
        await until(lambda: self.returncode is not None or self.output.count(text) >= count, timeout)
        assert self.output.count(text) >= count, f"exit code {self.returncode} before {text!r}:\n{self.output}"
        return self.output

    async def wait(self, timeout=20):
        """Return the exit code."""
        await until(lambda: self.returncode is not None, timeout)
        return self.returncode

    def signal(self, number):
        self._popen.send_signal(number)

    def terminate(self):
        self.signal(signal.SIGTERM)

    def kill(self):
        """kill -9. The process is gone when this returns."""
        self.signal(signal.SIGKILL)
        self._popen.wait()

    def pause(self):
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole group."""
        os.killpg(self.pid, signal.SIGINT)


@pytest.fixture
def spawn(tmp_path_factory):
    """`spawn(target, *args, env=, cwd=)` runs a module by name, a script by its `Path`, or `"-c", source`.

    `env` adds to the environment, and None as a value removes a variable. Whatever is left is killed afterwards.
    """
    logs = tmp_path_factory.mktemp("processes")
    processes = []

    def start(target, *args, env=None, cwd=PROJECT):
        is_module = isinstance(target, str) and not target.startswith("-") and not target.endswith(".py")
        command = [sys.executable, *(["-m"] if is_module else []), str(target), *map(str, args)]
        path = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": path} | (env or {})
        variables = {key: str(value) for key, value in variables.items() if value is not None}
        processes.append(Process(command, logs / f"{len(processes)}.log", variables, cwd))
        return processes[-1]

    # Children inherit an ignored SIGINT, which is how a shell starts a background job.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    yield start
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        print(f"--- process {process.pid} ---\n{process.output}")  # pytest shows it if the test failed
