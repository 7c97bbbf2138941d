"""Splits a URL or libpq's keyword form into libpq's keywords, and hides passwords in messages.

No error here quotes the text, because in a malformed DSN any part may be the password.
"""

from __future__ import annotations

import re
from urllib.parse import unquote, unquote_plus

_SCHEME = re.compile(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
# People do not escape their passwords, so the login ends at the first @ that the rest of a valid URL follows.
_URL = re.compile(
    r"""(?: (?P<user>[^:/?]*?) (?: :(?P<password>.*?) )? @ )??
        (?P<hosts> (?: (?:\[[\w:.%]+\]|[\w.%~-]*+) (?::[0-9]*+)? (?:,|(?=[/?]|\Z)) )*+ )
        (?: /(?P<dbname>[^/?\#]*) /? )?
        (?: \?(?P<query> (?: & | (?i:\w*(?:name|host|options|file|password|user)|ssl\w+)=[^&]*  # these may hold an @
                               | [\w.]+=[^&@]* )*+ ) )?""",
    re.VERBOSE | re.DOTALL,
)
_ADDRESS = re.compile(r"((?:\w*:){2,}[\w.%]*)|\[?(.*?)\]?(?::([0-9]*))?", re.DOTALL)  # bare IPv6, or host[:port]
_KEYWORD = re.compile(r"([\w.]+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|(?!')((?:[^\s\\]|\\.)*))(?:\s+|\Z)", re.DOTALL)
_PASSWORD = re.compile(
    r"""(://[^\s:/]*:) (?: .*(?=@) | (?!\d+\b)[^\s']+ )  # up to the @, unless the text was cut short before it
      | (password\s*=\s*) (?: '(?:[^'\\]|\\.)*' | \S+ )""",
    re.IGNORECASE | re.VERBOSE,
)


class UnusableDsn(Exception):
    """Says what is wrong, in words that can follow "is not a usable DSN:"."""


def read_keywords(text: str) -> dict[str, str]:
    """Read a URL or `keyword=value` pairs. `host` and `port` may be comma-separated lists."""
    text = text.removeprefix("\ufeff").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if scheme := _SCHEME.match(text):
        keywords = _read_url(text[scheme.end() :])
    elif _KEYWORD.match(text) and not _SCHEME.search(text.split()[0]):
        if _KEYWORD.sub("", text):
            raise UnusableDsn("expected keyword=value, with single quotes around a value that has spaces")
        keywords = {key: re.sub(r"\\(.)", r"\1", quoted or bare) for key, quoted, bare in _KEYWORD.findall(text)}
    else:
        raise UnusableDsn('write "postgresql://user:password@host:port/database" or "host=... dbname=..."')
    if any("\0" in value for value in keywords.values()):
        raise UnusableDsn("it contains a NUL character")
    return keywords


def without_passwords(message: str) -> str:
    """For a message that may quote a DSN, in either notation."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", message)


def _read_url(text: str) -> dict[str, str]:
    if not (url := _URL.fullmatch(text)):
        raise UnusableDsn("expected user:password@host:port/database?name=value, with a number as the port")
    if "@" in (url["dbname"] or "") and ":" in text[: url.start("dbname")]:
        raise UnusableDsn("it is unclear which @ ends the password; write the others as %40")
    login = {key: _decode(url[key]) for key in ("user", "password", "dbname") if url[key]}
    pairs = [pair.split("=", 1) for pair in (url["query"] or "").split("&") if pair]
    query = {key: _decode(value) if key.endswith("password") else unquote_plus(value) for key, value in pairs}
    query.pop("host", None)
    more_hosts = ",".join(unquote_plus(value) for key, value in pairs if key == "host")  # SQLAlchemy repeats the key
    return login | _hosts_and_ports(_decode(url["hosts"])) | query | _hosts_and_ports(more_hosts)


def _hosts_and_ports(addresses: str) -> dict[str, str]:
    found = [match for address in addresses.split(",") if (match := _ADDRESS.fullmatch(address))]
    lists = {"host": [match[1] or match[2] for match in found], "port": [match[3] or "" for match in found]}
    return {key: ",".join(values) for key, values in lists.items() if any(values)}


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # the percent signs were not escapes
        return text
