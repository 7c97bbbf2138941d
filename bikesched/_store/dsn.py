"""From a DSN as people have it to an asyncpg connection."""

from __future__ import annotations

import os
import re
import ssl
import time
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlencode

import asyncpg

from bikesched._base.errors import DatabaseUnavailable, InvalidArgument, WrongType
from bikesched._store.connect_errors import explain_connect
from bikesched._store.dsn_syntax import MalformedDsn, read_keywords

CONNECT_TIMEOUT = 10.0

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_SWITCH = {"true": "verify-full", "on": "require", "1": "require"} | dict.fromkeys(("false", "off", "0"), "disable")
_CHOICES = {
    "sslmode": _SSL_MODES,
    "channel_binding": ("disable", "prefer", "require"),
    "target_session_attrs": ("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
}
# Protections that asyncpg lacks, each with the values that ask for none.
_UNSUPPORTED = {
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}
# Tuning for other drivers and their pools. asyncpg would send these to the server, which refuses them.
_IGNORED = frozenset(
    {"keepalives", "keepalives_count", "keepalives_idle", "keepalives_interval", "tcp_user_timeout"}
    | {"client_encoding", "gssdelegation", "load_balance_hosts", "sslcompression", "sslsni"}
    | {"connection_limit", "pgbouncer", "pool_timeout", "prepared_statement_cache_size", "supa"}
)


@dataclass(repr=False, eq=False, slots=True)
class Dsn:
    """Where a database is and how to log in. What is None comes from the PG* variables, as in libpq."""

    hosts: list[tuple[str | None, int | None]]
    user: str | None
    password: str | None
    database: str | None
    connect_timeout: float | None
    statement_cache_size: int | None
    options: dict[str, str]  # asyncpg takes those it knows, and sends the rest as startup parameters

    def __str__(self) -> str:
        return self._describe(self.hosts)

    def __repr__(self) -> str:
        return f"<Dsn {self}>"

    async def connect(self, **overrides: Any) -> asyncpg.Connection[asyncpg.Record]:
        """Connect to the first suitable host, or raise as `explain_connect` does.

        `overrides` go to `asyncpg.connect`. The hosts share `timeout`; the DSN's `connect_timeout` bounds each.
        """
        allowed = overrides.pop("timeout", None) or (self.connect_timeout or CONNECT_TIMEOUT) * len(self.hosts)
        deadline = time.monotonic() + allowed
        wanted = self.options.get("target_session_attrs")
        roles = ["standby", "any"] if wanted == "prefer-standby" else [wanted]
        attempts = [(host, role) for role in roles for host in self.hosts]
        failures = []
        for tried, (host, role) in enumerate(attempts):
            share = (deadline - time.monotonic()) / (len(attempts) - tried)
            arguments = self._arguments(*host) | {"target_session_attrs": role, "timeout": None} | overrides
            try:
                return await explain_connect(
                    partial(asyncpg.connect, **arguments),
                    self._describe([host]),
                    timeout=min(share, self.connect_timeout or share),
                )
            except DatabaseUnavailable as failure:
                failures.append(str(failure))
                # After a failover, later connections need not wait for the dead host again.
                self.hosts = sorted(self.hosts, key=host.__eq__)
        raise DatabaseUnavailable("; ".join(failures))

    def _arguments(self, host: str | None, port: int | None) -> dict[str, Any]:
        options = dict(self.options)
        arguments: dict[str, Any] = {"host": host, "port": port}
        arguments |= {"user": self.user, "password": self.password, "database": self.database}
        if self.statement_cache_size is not None:
            arguments["statement_cache_size"] = self.statement_cache_size
        if host and host.startswith("/"):  # libpq, too, uses no TLS on a unix socket
            arguments["ssl"] = False
        elif options.get("sslrootcert") == "system":
            if any(key.startswith("ssl") for key in options.keys() - {"sslmode", "sslrootcert"}):
                # asyncpg reads its other TLS options only beside a file of roots.
                paths = ssl.get_default_verify_paths()
                options["sslrootcert"] = paths.cafile or paths.openssl_cafile
            else:
                arguments["ssl"] = True
        return arguments | {"dsn": f"postgresql://?{urlencode(options)}"}

    def _describe(self, hosts: list[tuple[str | None, int | None]]) -> str:
        addresses = ",".join(
            (f"[{host}]" if host and ":" in host else host or "") + (f":{port}" if port else "") for host, port in hosts
        )
        return f"postgresql://{self.user + '@' if self.user else ''}{addresses}/{self.database or ''}"


def parse_dsn(text: str, argument: str = "database") -> Dsn:
    """Read a URL or libpq's keyword form. Errors name `argument` and never quote the text."""
    if not isinstance(text, str):
        raise WrongType(f"{argument} must be a DSN string, not {type(text).__name__}")
    try:
        return _interpret(read_keywords(text))
    except MalformedDsn as error:
        reason = str(error)
    raise InvalidArgument(f"{argument} is not a usable DSN: {reason}")


def _interpret(keywords: dict[str, str]) -> Dsn:
    options = {key: value for key, value in keywords.items() if key not in _IGNORED}
    _settle_security(options)
    hosts = _take_hosts(options)
    if len(hosts) > 1:
        options.setdefault("target_session_attrs", "read-write")
    if fallback := options.pop("fallback_application_name", None):
        options.setdefault("application_name", fallback)
    for key in ("schema", "currentSchema"):  # Prisma's and JDBC's
        if key in options:
            options.setdefault("search_path", options.pop(key))
    cache_size = _take_number(options, "statement_cache_size")
    return Dsn(
        hosts=hosts,
        user=options.pop("user", None),
        password=options.pop("password", None),
        database=options.pop("database", options.pop("dbname", None)),
        connect_timeout=_take_number(options, "connect_timeout") or None,
        statement_cache_size=None if cache_size is None else int(cache_size),
        options=options,
    )


def _take_number(options: dict[str, str], key: str) -> float | None:
    text = options.pop(key, None)
    if text is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise MalformedDsn(f"{key} must be a number, zero or more")
    return None if text is None else float(text)


def _take_hosts(options: dict[str, str]) -> list[tuple[str | None, int | None]]:
    if "hostaddr" in options and "host" in options and options.get("sslmode") == "verify-full":
        raise MalformedDsn("a certificate cannot be checked against host while connecting to hostaddr; give only host")
    hosts = options.pop("hostaddr", options.pop("host", "")).split(",")
    ports = options.pop("port", "").split(",")
    if not all(re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16 for port in ports if port):
        raise MalformedDsn("a port must be a number from 1 to 65535")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise MalformedDsn(f"it has {len(ports)} ports for {len(hosts)} hosts")
    return [(host or None, int(port) if port else None) for host, port in zip(hosts, ports, strict=True)]


def _settle_security(options: dict[str, str]) -> None:
    """Rewrite the security options as ones that asyncpg has and that protect no less, or refuse them."""
    for key, harmless in _UNSUPPORTED.items():
        if key in options and options.pop(key) not in harmless:
            raise MalformedDsn(f"asyncpg cannot enforce its {key}; use sslmode=verify-full to authenticate the server")
    if options.pop("requiressl", None) == "1":
        options.setdefault("sslmode", "require")
    switch = options.pop("ssl", "").lower()
    if switch:
        options.setdefault("sslmode", _SSL_SWITCH.get(switch, switch))
    for key, choices in _CHOICES.items():
        if key in options and options[key] not in choices:
            raise MalformedDsn(f"{key} must be one of {', '.join(choices)}")
    if _SSL_SWITCH.get(switch, switch) in _SSL_MODES[3:] and options["sslmode"] in _SSL_MODES[:3]:
        raise MalformedDsn("ssl demands TLS, but sslmode does not")
    # asyncpg has no channel binding. A verified certificate also rules out a man in the middle.
    binding = options.pop("channel_binding", None) == "require"
    if binding or options.get("sslrootcert") == "system":
        if options.get("sslmode") == "disable":
            raise MalformedDsn("channel_binding=require and sslrootcert=system need TLS, but sslmode is disable")
        options["sslmode"] = "verify-full"
    if options.get("sslmode") == "verify-full" and not _has_own_roots():
        options.setdefault("sslrootcert", "system")


def _has_own_roots() -> bool:
    return "PGSSLROOTCERT" in os.environ or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
