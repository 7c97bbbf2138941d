"""A DSN in any of its spellings, rewritten as one plain URL for each host, which asyncpg parses and connects to."""

from __future__ import annotations

import os
import random
import ssl
import time
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import asyncpg

from bikesched._base.errors import DatabaseError, DatabaseUnavailable, InvalidArgument, WrongType
from bikesched._store.connect_errors import explain_connect
from bikesched._store.dsn_defaults import variable_for, with_defaults
from bikesched._store.dsn_parameters import UnusableParameter, for_asyncpg, in_libpq_terms
from bikesched._store.dsn_syntax import UnusableDsn, read_keywords

CONNECT_TIMEOUT = 10.0

_NOT_IN_URL = ("connect_timeout", "load_balance_hosts", "statement_cache_size")


class Dsn:
    """Where a database is and how to log in. The environment and the service file are read at each connection."""

    def __init__(self, keywords: dict[str, str], defaults: bool) -> None:
        self._keywords = keywords
        self._defaults = defaults
        self._failed_at: dict[str, float] = {}

    def __str__(self) -> str:
        return _describe(self._keywords)

    def __repr__(self) -> str:
        return f"<Dsn {self}>"

    def hosts(self) -> list[dict[str, str]]:
        """The keywords for each host, with the defaults filled in."""
        try:
            return _for_each_host(in_libpq_terms(with_defaults(self._keywords)) if self._defaults else self._keywords)
        except UnusableDsn as error:
            variable = variable_for(error.keyword) if isinstance(error, UnusableParameter) else None
            reason = f"{error} ({variable} is set)" if variable else str(error)
        raise DatabaseError(f"cannot connect to {self}: {reason}")

    def url(self, **changes: object) -> str:
        """The first host as a URL that asyncpg takes, with the password. A change to None removes a keyword."""
        keywords = {key: value for key, value in self.hosts()[0].items() if key not in _NOT_IN_URL} | changes
        return _url({key: str(value) for key, value in keywords.items() if value is not None})

    async def connect(
        self, *, timeout: float | None = None, without: tuple[str, ...] = (), **overrides: Any
    ) -> asyncpg.Connection[asyncpg.Record]:
        """Connect to the first suitable host, or raise as `explain_connect` does.

        asyncpg has one timeout for all hosts, which a silent one would use up. So the hosts are tried here: they share
        `timeout`, and `connect_timeout` bounds each. `without` are keywords to leave out. `overrides` go to asyncpg.
        """
        hosts = self.hosts()
        shared = hosts[0]
        if shared.get("load_balance_hosts") == "random":
            random.shuffle(hosts)
        # After a failover, later connections need not wait for the dead host again.
        hosts.sort(key=lambda host: self._failed_at.get(_describe(host), 0))
        limit = max(float(shared.get("connect_timeout", 0)), 0)
        deadline = time.monotonic() + (timeout or (limit or CONNECT_TIMEOUT) * len(hosts))
        wanted = shared.get("target_session_attrs", "read-write" if len(hosts) > 1 else "any")
        roles = ["standby", "any"] if wanted == "prefer-standby" else [wanted]
        attempts = [host | {"target_session_attrs": role} for role in roles for host in hosts]
        failures = []
        for tried, host in enumerate(attempts):
            share = (deadline - time.monotonic()) / (len(attempts) - tried)
            arguments = _arguments({key: value for key, value in host.items() if key not in without}) | overrides
            try:
                return await explain_connect(
                    partial(asyncpg.connect, **arguments), _describe(host), timeout=min(share, limit or share)
                )
            except DatabaseUnavailable as failure:
                failures.append(str(failure))
                self._failed_at[_describe(host)] = time.monotonic()
        raise DatabaseUnavailable("; ".join(failures))


def parse_dsn(text: str, argument: str = "database", *, defaults: bool = True) -> Dsn:
    """Read a URL or libpq's keyword form. Errors name `argument` and never quote the text.

    `defaults=False` is for an embedded server, which a service or PG* variable that is set for another must not affect.
    """
    if not isinstance(text, str):
        raise WrongType(f"{argument} must be a DSN string, not {type(text).__name__}")
    try:
        keywords = in_libpq_terms(read_keywords(text))
        _for_each_host(keywords)  # finds keywords that contradict each other now, not at start()
        return Dsn(keywords, defaults)
    except UnusableDsn as error:
        reason = str(error)
    raise InvalidArgument(f"{argument} is not a usable DSN: {reason}")


def _for_each_host(keywords: dict[str, str]) -> list[dict[str, str]]:
    lists = {key: keywords[key].split(",") for key in ("host", "hostaddr", "port") if keywords.get(key)}
    count = len(next(iter(lists.values()), [""]))
    if len(lists.get("port", ())) == 1:
        lists["port"] *= count
    for key, values in lists.items():
        if len(values) != count:
            raise UnusableDsn(f"it has {len(values)} {key}s for {count} hosts")
    hosts = [for_asyncpg(keywords | {key: values[n] for key, values in lists.items()}) for n in range(count)]
    for host in hosts:
        if "hostaddr" in host:
            host["host"] = host.pop("hostaddr")
    return hosts


def _arguments(keywords: dict[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {"timeout": None}
    if "statement_cache_size" in keywords:
        arguments["statement_cache_size"] = int(keywords["statement_cache_size"])
    if keywords.get("host", "").startswith("/"):  # libpq, too, uses no TLS on a unix socket
        arguments |= {"ssl": False, "direct_tls": False}
    elif keywords.get("sslmode") == "verify-full" and _trusts_system_roots(keywords):
        more_options = any(key.startswith("ssl") for key in keywords.keys() - {"sslmode", "sslrootcert"})
        if more_options or _has_own_file("postgresql.crt") or _has_own_file("root.crl"):
            paths = ssl.get_default_verify_paths()  # asyncpg reads its other TLS options only beside a file of roots
            keywords = keywords | {"sslrootcert": paths.cafile or paths.openssl_cafile}
        else:
            arguments["ssl"] = True
    return arguments | {"dsn": _url({key: value for key, value in keywords.items() if key not in _NOT_IN_URL})}


def _trusts_system_roots(keywords: dict[str, str]) -> bool:
    return keywords["sslrootcert"] == "system" if "sslrootcert" in keywords else not _has_own_file("root.crt")


def _has_own_file(name: str) -> bool:
    return os.path.exists(os.path.expanduser(f"~/.postgresql/{name}"))


def _url(keywords: dict[str, str]) -> str:
    query = dict(keywords)
    user, password, database = (quote(query.pop(key, ""), safe="") for key in ("user", "password", "dbname"))
    on_tcp = not query.get("host", "/").startswith("/")
    address = quote(_address(query.pop("host"), query.pop("port", "")), safe="[]:") if on_tcp else ""
    url = f"postgresql://{user}{password and ':' + password}@{address}{database and '/' + database}"
    return f"{url}?{urlencode(query, quote_via=quote)}" if query else url


def _describe(keywords: dict[str, str]) -> str:
    hosts, ports = (
        (keywords.get("host") or keywords.get("hostaddr", "")).split(","),
        keywords.get("port", "").split(","),
    )
    addresses = ",".join(_address(host, ports[n % len(ports)]) for n, host in enumerate(hosts))
    user = keywords.get("user", "")
    return f"postgresql://{user and user + '@'}{addresses}/{keywords.get('dbname', '')}"


def _address(host: str, port: str) -> str:
    return (f"[{host}]" if ":" in host and not host.startswith("/") else host) + (port and f":{port}")
