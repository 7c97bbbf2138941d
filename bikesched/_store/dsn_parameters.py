"""What each parameter of libpq and of other drivers means here: it is translated, ignored or refused.

A parameter that is not named here goes to asyncpg, which sends those that it does not know to the server.
"""

from __future__ import annotations

import re

from bikesched._store.dsn_syntax import UnusableDsn

# Tuning of other drivers and their pools. None of it changes where we connect, as whom, or how safely.
_IGNORED = re.compile(
    r"""keepalives\w* | tcp_user_timeout | client_encoding | sslcompression | max_protocol_version  # libpq
      | prepared_statement_cache_size | prepare_threshold | async_fallback | command_timeout | timeout  # Python's
      | max_cached_statement_lifetime | max_cacheable_statement_size | min_size | max_size
      | pgbouncer | connection_limit | socket_timeout | max_(idle_)?connection_lifetime  # Prisma
      | pool(_\w+)? | (default_query_exec|statement_cache)_mode | (statement|description)_cache_capacity  # pgx
      | binary_parameters | prefer_simple_protocol | encoding | prepared_statements | reconnect | checkout_timeout
      | query_timeout | uselibpqcompat | supa | workaround  # node-postgres and Supabase
      | prepareThreshold | preparedStatementCache\w+ | preferQueryMode | autosave | cleanupSavepoints  # JDBC from here
      | (socket|login|cancelSignal|sslResponse|gssResponse)Timeout | tcpKeepAlive | tcpNoDelay | hostRecheckSeconds
      | (send|maxSend|recv|receive)BufferSize | maxResultBuffer | adaptiveFetch\w* | defaultRowFetchSize
      | reWriteBatchedInserts | stringtype | unknownLength | assumeMinServerVersion | protocolVersion | readOnlyMode
      | logger(Level|File) | loglevel | logUnclosedConnections | logServerErrorDetail | databaseMetadataCache\w+
      | allowEncodingChanges | charSet | characterEncoding | useUnicode | disableColumnSanitiser | escapeSyntaxCallMode
      | groupStartupParameters | hideUnprivilegedObjects | quoteReturningIdentifiers | xmlFactoryFactory
      | jaasApplicationName | jaasLogin | useSpnego | gssUseDefaultCreds | binaryTransfer\w* | \w+FactoryArg""",
    re.VERBOSE | re.IGNORECASE,
)
# By the name in lower case.
_RENAMED = {
    "database": "dbname",
    "schema": "search_path",
    "currentschema": "search_path",
    "applicationname": "application_name",
    "connecttimeout": "connect_timeout",
    "channelbinding": "channel_binding",
    "requireauth": "require_auth",
    "kerberosservername": "krbsrvname",
    "targetservertype": "target_session_attrs",
    "loadbalancehosts": "load_balance_hosts",
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_CHOICES = {
    "sslmode": _SSL_MODES,
    "ssl": _SSL_MODES,
    "sslaccept": ("strict", "accept_invalid_certs"),
    "channel_binding": ("disable", "prefer", "require"),
    "target_session_attrs": ("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
    "load_balance_hosts": ("disable", "random"),
}
_SYNONYMS = {
    "ssl": {"true": "verify-full", "on": "require", "1": "require", "no-verify": "require"}
    | dict.fromkeys(("false", "off", "0"), "disable"),
    "sslmode": {"no-verify": "require"},
    "target_session_attrs": {"master": "primary"}
    | dict.fromkeys(("secondary", "slave"), "standby")
    | dict.fromkeys(("prefersecondary", "preferslave"), "prefer-standby"),
    "load_balance_hosts": {"true": "random", "false": "disable"},
}
_VERIFY_INSTEAD = "use sslmode=verify-full to authenticate the server"
_FUNCTION_INSTEAD = "pass a function that connects in place of the DSN"
# What asyncpg cannot do: the values that do not ask for it, and what to write instead.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "gssencmode": (("disable", "allow", "prefer"), _VERIFY_INSTEAD),
    "require_auth": ((), _VERIFY_INSTEAD),
    "requirepeer": ((), "remove it, and keep the socket in a folder that only the server can write to"),
    "gssdelegation": (("0",), "remove it"),
    "sslcertmode": (("allow",), "remove it; a certificate is sent if there is one and the server asks"),
    "sslcrldir": ((), "put the revocation lists in one file, and name that in sslcrl"),
    "sslsni": (("1",), "remove it, or give the host as an IP address"),
    "sslkeylogfile": ((), "set SSLKEYLOGFILE"),
    "min_protocol_version": (("3.0",), "remove it; asyncpg speaks version 3.0"),
    "replication": (("0", "false", "off", "no"), "remove it"),
    "readonly": (("false",), "remove it; bikesched has to write"),
    "sslidentity": ((), "give the certificate and its key as PEM files, in sslcert and sslkey"),
    "sslfactory": (("org.postgresql.ssl.nonvalidatingfactory", "org.postgresql.ssl.libpqfactory"), _VERIFY_INSTEAD),
    "sslhostnameverifier": ((), _VERIFY_INSTEAD),
    "sslpasswordcallback": ((), "give the key's password in sslpassword"),
} | dict.fromkeys(
    (
        *("scram_client_key", "scram_server_key", "oauth_issuer", "oauth_client_id", "oauth_client_secret"),
        *("oauth_scope", "socketfactory", "authenticationpluginclassname", "localsocketaddress"),
    ),
    ((), _FUNCTION_INSTEAD),
)


class UnusableParameter(UnusableDsn):
    def __init__(self, keyword: str, problem: str) -> None:
        super().__init__(f"{keyword} {problem}")
        self.keyword = keyword


def in_libpq_terms(written: dict[str, str]) -> dict[str, str]:
    """Rename other drivers' parameters, drop their tuning, and check each value."""
    keywords = {}
    for name, value in written.items():
        if not _IGNORED.fullmatch(name):
            keyword = _RENAMED.get(name.lower(), name.lower())
            keywords[keyword] = value and _checked(keyword, value)  # an empty value overrides its PG* variable
    if keywords.pop("requiressl", "").startswith("1"):
        keywords.setdefault("sslmode", "require")
    if accept := keywords.pop("sslaccept", None):  # so the URL is Prisma's, where sslcert is the server's issuer
        if "sslcert" in keywords and "sslkey" not in keywords:
            keywords.setdefault("sslrootcert", keywords.pop("sslcert"))
        if accept == "strict" and keywords.get("sslmode") != "disable":
            keywords["sslmode"] = "verify-full"
    if switch := keywords.pop("ssl", None):
        keywords["sslmode"] = keywords.get("sslmode") or switch
        if switch in _SSL_MODES[3:] and keywords["sslmode"] in _SSL_MODES[:3]:
            raise UnusableDsn("ssl demands TLS, but sslmode does not")
    return keywords


def for_asyncpg(keywords: dict[str, str]) -> dict[str, str]:
    """Replace what asyncpg lacks by something that protects no less. Call it once the defaults are filled in."""
    options = {keyword: value for keyword, value in keywords.items() if value and keyword not in _UNSUPPORTED}
    if fallback := options.pop("fallback_application_name", None):
        options.setdefault("application_name", fallback)
    # asyncpg has no channel binding. A verified certificate also rules out a man in the middle.
    if options.pop("channel_binding", None) == "require":
        if options.get("sslmode") == "disable" or options.get("host", "").startswith("/"):
            raise UnusableParameter("channel_binding", "needs TLS, which is off with sslmode=disable and on a socket")
        options["sslmode"] = "verify-full"
        if "hostaddr" not in options:
            options.setdefault("host", "localhost")  # with no host, asyncpg would try sockets first
    if options.get("sslrootcert") == "system":
        if options.get("sslmode") == "disable":
            raise UnusableParameter("sslrootcert", "is system, which needs TLS, but sslmode is disable")
        options["sslmode"] = "verify-full"
    host = options.get("host")
    if host and "hostaddr" in options and (options.get("sslmode") == "verify-full" or host.startswith("/")):
        raise UnusableParameter("hostaddr", "cannot be combined with verify-full or a socket; give only host")
    return options


def _checked(keyword: str, value: str) -> str:
    if keyword in _UNSUPPORTED and value.lower() not in _UNSUPPORTED[keyword][0]:
        raise UnusableParameter(keyword, f"asks for something that asyncpg cannot do: {_UNSUPPORTED[keyword][1]}")
    if keyword in _CHOICES:
        value = _SYNONYMS.get(keyword, {}).get(value.lower(), value.lower())
        if value not in _CHOICES[keyword]:
            raise UnusableParameter(keyword, f"must be one of {', '.join(_CHOICES[keyword])}")
    if keyword == "connect_timeout" and not re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]+)?", value):
        raise UnusableParameter(keyword, "must be a number of seconds")
    if keyword == "statement_cache_size" and not re.fullmatch("[0-9]{1,9}", value):
        raise UnusableParameter(keyword, "must be a whole number, zero or more")
    if keyword == "port" and not all(
        re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16 for port in value.split(",") if port
    ):
        raise UnusableParameter(keyword, "must be a number from 1 to 65535")
    if keyword == "host" and any(host.startswith("@") for host in value.split(",")):
        raise UnusableParameter(keyword, "is an abstract socket, which asyncpg cannot reach: give a folder or a name")
    return value
