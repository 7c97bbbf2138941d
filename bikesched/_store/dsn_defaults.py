"""What a DSN leaves out, from libpq's service file and the PG* variables."""

from __future__ import annotations

import os
from pathlib import Path

from bikesched._store.dsn_syntax import UnusableDsn

# asyncpg reads the variables for the login itself, such as PGUSER, PGPASSFILE and PGDATABASE. It would ignore most of
# those below. The rest choose the hosts and the TLS mode, which have to be known before asyncpg is called.
_VARIABLES = {
    keyword: "PG" + keyword.replace("_", "").upper()
    for keyword in (
        *("host", "hostaddr", "port", "target_session_attrs", "load_balance_hosts", "service", "servicefile"),
        *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir", "sslcertmode", "sslsni"),
        *("sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version", "min_protocol_version"),
        *("channel_binding", "require_auth", "requirepeer", "gssencmode", "gssdelegation"),
        *("options", "datestyle", "geqo"),
    )
} | {"application_name": "PGAPPNAME", "connect_timeout": "PGCONNECT_TIMEOUT", "timezone": "PGTZ"}
_SERVER_SETTINGS = ("datestyle", "geqo", "timezone")


def with_defaults(keywords: dict[str, str]) -> dict[str, str]:
    """As in libpq, the DSN comes first, then its service, and then the environment."""
    environment = {keyword: os.environ[name] for keyword, name in _VARIABLES.items() if os.environ.get(name)}
    if os.environ.get("PGREQUIRESSL", "").startswith("1"):
        environment.setdefault("sslmode", "require")
    for setting in _SERVER_SETTINGS:
        if environment.get(setting, "").lower() == "default":
            del environment[setting]
    given = environment | keywords
    service = _read_service(given["service"], given.get("servicefile")) if given.get("service") else {}
    merged = environment | service | keywords
    return {keyword: value for keyword, value in merged.items() if keyword not in ("service", "servicefile")}


def variable_for(keyword: str) -> str | None:
    """The variable that is set for a keyword, so that an error can name it."""
    return name if (name := _VARIABLES.get(keyword)) and os.environ.get(name) else None


def _read_service(name: str, own_file: str | None) -> dict[str, str]:
    """asyncpg's reader is not used, because it ignores PGSERVICE, a missing service and the keywords it lacks."""
    usual = f"{os.environ.get('APPDATA')}/postgresql/.pg_service.conf" if os.name == "nt" else "~/.pg_service.conf"
    files = [Path(own_file or os.path.expanduser(usual))]
    if folder := os.environ.get("PGSYSCONFDIR"):
        files.append(Path(folder, "pg_service.conf"))
    for file in filter(os.path.exists, files):
        try:
            lines = [line.strip() for line in file.read_text("utf-8-sig", "replace").split("\n")]
        except OSError as error:
            raise UnusableDsn(f"the service file {file} cannot be read: {error.strerror}") from None
        for start, line in enumerate(lines, 1):
            if line.startswith(f"[{name}]"):
                return _read_section(file, lines, start)
    raise UnusableDsn(
        f"the service {name!r} is not defined in {' or '.join(map(str, files))}; name its file in PGSERVICEFILE"
    )


def _read_section(file: Path, lines: list[str], start: int) -> dict[str, str]:
    keywords: dict[str, str] = {}
    for number, line in enumerate(lines[start:], start + 1):
        if line.startswith("["):
            break
        if line and not line.startswith("#"):
            keyword, equals, value = line.partition("=")
            if not equals or not keyword.isidentifier() or keyword == "service":
                raise UnusableDsn(f"line {number} of {file} must be keyword=value, and no service or LDAP lookup")
            keywords.setdefault(keyword, value)
    return keywords
