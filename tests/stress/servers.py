"""The servers of a run. Each is a child of this process, listens on loopback only, and stops with its `with` block."""

import asyncio
import atexit
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import asyncpg

from bikesched._embedded.binaries import plan_server
from bikesched._embedded.supervisor import as_account
from tests.support.waiting import until

CONNECTION_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)


class Server:
    """A program with a private folder and a port. Under root it runs as an unprivileged user."""

    AT_ONCE = signal.SIGQUIT

    def __init__(self, password):
        self.password = password
        self.folder = Path(tempfile.mkdtemp(prefix="bikesched-stress-"))
        self.data = self.folder / "data"
        self.port = _free_port()
        self._plan = plan_server(self.data)
        self._process = None
        self._environment = {}
        self._give_away(self.folder)

    def dsn(self, user="postgres"):
        return f"postgresql://{user}:{self.password}@127.0.0.1:{self.port}/postgres?sslmode=disable"

    async def stop(self, how=signal.SIGINT):
        if self._process is not None:
            self._process.send_signal(how)
            await asyncio.to_thread(self._process.wait)
            self._process = None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.stop(self.AT_ONCE)
        shutil.rmtree(self.folder)

    def _write(self, name, text):
        (path := self.folder / name).write_text(text)
        self._give_away(path)
        return path

    def _give_away(self, path):
        if self._plan.account:
            os.chown(path, *self._plan.account)

    def _spawn(self, *command):
        options = as_account(self._plan.account)
        options["env"] = options.get("env", os.environ) | self._environment
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    async def _run(self, *command):
        assert await asyncio.to_thread(self._spawn(*command).wait) == 0, (self.folder / "log").read_text()

    async def _serve(self, *command):
        """Returns as soon as it accepts a connection."""
        self._process = self._spawn(*command)
        await until(self._answers, 120)

    async def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()[-3000:]
        with suppress(*CONNECTION_ERRORS):
            await (await asyncpg.connect(self.dsn())).close()
            return True


class Postgres(Server):
    """Durability is at its defaults. BIKESCHED_POSTGRES_BIN chooses the version."""

    _initialized = None

    @classmethod
    @asynccontextmanager
    async def fresh(cls):
        pristine = await Postgres._pristine()
        async with cls(pristine.password) as server:
            await server._run("cp", "-Rp", pristine.data, server.data)
            await server.start()
            await server.execute(f"CREATE ROLE app LOGIN PASSWORD '{server.password}'")
            await server.execute("GRANT CREATE ON DATABASE postgres TO app")
            yield server

    @staticmethod
    async def _pristine():
        """A server that is never started. Copying its data is quicker than initdb."""
        if Postgres._initialized is None:
            server = Postgres(secrets.token_hex(16))
            atexit.register(shutil.rmtree, server.folder)
            # md5, because a SCRAM handshake for each of thousands of connections is CPU that the nodes need.
            options = ["-U", "postgres", "-A", "md5", "--pwfile", server._write("password", server.password)]
            await server._run(server._program("initdb"), *options, "-E", "UTF8", "--no-locale", "-N", server.data)
            Postgres._initialized = server
        return Postgres._initialized

    @asynccontextmanager
    async def synchronous_standby(self):
        async with Postgres(self.password) as standby:
            copy = ["-d", self.dsn(), "-D", standby.data, "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            await standby._run(self._program("pg_basebackup"), *copy)
            await standby.start()
            await self.configure("synchronous_standby_names", "*")
            await until(lambda: self.execute("SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication"))
            yield standby

    async def start(self):
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 150,
            "shared_buffers": "256MB",
        }
        await self._serve(self._program("postgres"), "-D", self.data, *(f"--{k}={v}" for k, v in settings.items()))

    async def crash(self):
        """What `pg_ctl stop -m immediate` sends."""
        await self.stop(signal.SIGQUIT)

    async def configure(self, setting, value):
        await self.execute(f"ALTER SYSTEM SET {setting} = '{value}'")
        await self.execute("SELECT pg_reload_conf()")

    async def execute(self, statement):
        connection = await asyncpg.connect(self.dsn())
        try:
            return await connection.fetchval(statement)
        finally:
            connection.terminate()

    def _program(self, name):
        return Path(self._plan.binaries, name)


class SteppingPostgres(Postgres):
    """A server whose clock can be set, by whole seconds.

    libfaketime gives it a file's modification time, plus the time since it started. An offset written in the file would
    crash it: PostgreSQL reads the clock in signal handlers, where opening a file is not safe.

    A backend that waits goes by the real time for its timeouts. So `lock_timeout` does not fire while the clock is
    ahead, and `idle_in_transaction_session_timeout` may fire early while it is behind.
    """

    def __init__(self, password):
        assert FAKETIME, "libfaketime is not installed"
        super().__init__(password)
        self.offset = 0

    async def start(self):
        self._write("clock", "")
        self._started = int(time.time())
        self.step_clock(0)
        self._environment = {
            "LD_PRELOAD": str(FAKETIME),
            "FAKETIME": "%",
            "FAKETIME_FOLLOW_FILE": str(self.folder / "clock"),
            "FAKETIME_DONT_RESET": "1",
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_DISABLE_SHM": "1",
            "NO_FAKE_STAT": "1",
        }
        await super().start()

    def step_clock(self, seconds):
        self.offset += seconds
        os.utime(self.folder / "clock", (self._started + self.offset,) * 2)


class PgBouncer(Server):
    AT_ONCE = signal.SIGKILL  # it has no handler for SIGQUIT, which a shell's background job ignores

    @classmethod
    @asynccontextmanager
    async def before(cls, postgres):
        """In transaction mode, with all else at its defaults but the number of clients."""
        assert PGBOUNCER, "pgbouncer is not installed"
        async with cls(postgres.password) as pooler:
            users = pooler._write("users", "".join(f'"{user}" "{pooler.password}"\n' for user in ("app", "postgres")))
            settings = (
                f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {pooler.port}\nunix_socket_dir =\n"
                f"auth_type = md5\nauth_file = {users}\npool_mode = transaction\nmax_client_conn = 200\n"
            )
            await pooler._serve(PGBOUNCER, pooler._write("pgbouncer.ini", settings))
            yield pooler


def _free_port():
    """Below the ports that the system gives to clients, so that none of them takes it while the server is down."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(12_000)))
            return probe.getsockname()[1]
