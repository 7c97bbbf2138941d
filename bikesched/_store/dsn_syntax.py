"""The two notations of a DSN, each read into libpq's keywords.

No error here quotes the text: in a malformed DSN any part may be the password.
"""

from __future__ import annotations

import re
from urllib.parse import unquote, unquote_plus

_SCHEME = re.compile(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>[\w.%~-]*))(?::(?P<port>[0-9]*))?")
_LOCATION = re.compile(r"(?P<hosts>[^/?]*)(?:/(?P<dbname>[^/?#]*)/?)?(?:\?(?P<query>.*))?", re.DOTALL)
_KEYWORD = re.compile(r"([\w.]+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))(?:\s+|\Z)", re.DOTALL)
# An @ in any other parameter shows that the "query" is really the middle of a password.
_MAY_HOLD_AT = frozenset(
    {"application_name", "dbname", "host", "options", "passfile", "password", "user"}
    | {"sslcert", "sslcrl", "sslkey", "sslpassword", "sslrootcert"}
)
_PASSWORD = re.compile(
    r"""(://[^\s:/]*:) (?: .*(?=@) | (?!\d+\b)[^\s']+ )  # up to the @, unless the text was cut short before it
      | (password\s*=\s*) (?: '(?:[^'\\]|\\.)*' | \S+ )""",
    re.IGNORECASE | re.VERBOSE,
)


class MalformedDsn(Exception):
    """Says what is wrong, in words that can follow "is not a usable DSN:"."""


def read_keywords(text: str) -> dict[str, str]:
    """Read a URL or `keyword=value` pairs. `host` and `port` may be comma-separated lists."""
    text = text.removeprefix("\ufeff").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if scheme := _SCHEME.match(text):
        keywords = _read_url(text[scheme.end() :])
    elif _KEYWORD.match(text) and not _SCHEME.search(text.split()[0]):
        keywords = _read_pairs(text)
    else:
        raise MalformedDsn('write "postgresql://user:password@host:port/database" or "host=... dbname=..."')
    if any("\0" in value for value in keywords.values()):
        raise MalformedDsn("it contains a NUL character")
    return {key: value for key, value in keywords.items() if value}


def without_passwords(message: str) -> str:
    """For a message that may quote a DSN, in either notation."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", message)


def _read_pairs(text: str) -> dict[str, str]:
    keywords, position = {}, 0
    while position < len(text):
        pair = _KEYWORD.match(text, position)
        if not pair:
            raise MalformedDsn("expected keyword=value, with single quotes around a value that has spaces")
        keywords[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "")
        position = pair.end()
    return keywords


def _read_url(text: str) -> dict[str, str]:
    """Try each @ as the end of the credentials, since people do not escape their passwords."""
    splits = [("", text)] + [(text[: at.start()], text[at.end() :]) for at in re.finditer("@", text)]
    readings = [reading for split in splits if (reading := _reading(*split)) is not None]
    if not readings:
        raise MalformedDsn("expected user:password@host:port/database?name=value, with a number as the port")
    if len(readings) > 1 and "@" in readings[0]["dbname"]:
        raise MalformedDsn("it is unclear which @ ends the password; write the others as %40")
    return readings[0]


def _reading(credentials: str, rest: str) -> dict[str, str] | None:
    user, _, password = credentials.partition(":")
    location = _LOCATION.fullmatch(rest)
    if not location or "/" in user or "?" in user:
        return None
    addresses = _addresses(location["hosts"])
    query = _query(location["query"] or "")
    if addresses is None or query is None:
        return None
    written = {"user": _decode(user), "password": _decode(password), "dbname": _decode(location["dbname"] or "")}
    return written | addresses | query


def _addresses(text: str) -> dict[str, str] | None:
    hosts, ports = [], []
    for part in text.split(","):
        if part.startswith("/"):
            name, port = re.sub(r":[0-9]+\Z", "", part), "".join(re.findall(r":([0-9]+)\Z", part))
        elif address := _ADDRESS.fullmatch(part):
            name, port = _decode(address["ipv6"] or address["name"]), address["port"] or ""
        else:
            return None
        hosts.append(name)
        ports.append(port)
    return {"host": ",".join(hosts)} | ({"port": ",".join(ports)} if any(ports) else {})


def _query(text: str) -> dict[str, str] | None:
    keywords, hosts = {}, []
    for pair in filter(None, text.split("&")):
        key, equals, value = pair.partition("=")
        if not equals or not re.fullmatch(r"[\w.]+", key) or ("@" in value and key not in _MAY_HOLD_AT):
            return None
        value = _decode(value) if key.endswith("password") else unquote_plus(value)
        if key == "host":  # SQLAlchemy repeats it, each time with a port
            hosts += [f"[{host}]" if re.fullmatch(r"(\w*:){2,}[\w.]*", host) else host for host in value.split(",")]
        else:
            keywords[key] = value
    addresses = _addresses(",".join(hosts)) if hosts else {}
    return None if addresses is None else keywords | addresses


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # so its percent signs were meant as they stand
        return text
