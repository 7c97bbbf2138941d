import os
import random
from urllib.parse import quote

import pytest

from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._store.dsn import parse_dsn
from tests.support.databases import keywords_of


@pytest.fixture(autouse=True)
def _no_defaults(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ann:hunter2@db:6432/shop",
        "postgres://ann:hunter2@db:6432/shop",
        "postgresql+asyncpg://ann:hunter2@db:6432/shop?prepared_statement_cache_size=0",
        "postgresql+psycopg://ann:hunter2@db:6432/shop?keepalives=1&gssencmode=disable&channel_binding=prefer",
        "\ufeff 'postgresql://ann:hunter2@db:6432/shop'\r\n",
        '"POSTGRESQL://ann:hunter2@db:6432/shop?"',
        "postgresql:///shop?host=db&port=6432&user=ann&password=hunter2",
        "postgresql://ann:hunter2@/shop?host=db:6432",
        "postgresql://ann:hunter2@db/shop?port=6432",
        "postgresql://ann:hunter2@:6432/shop?host=db",
        "jdbc:postgresql://db:6432/shop?user=ann&password=hunter2&prepareThreshold=0&tcpKeepAlive=true&socketTimeout=9",
        "postgresql://ann:hunter2@db:6432/shop?pgbouncer=true&connection_limit=1&socket_timeout=5&pool_timeout=0",
        "postgres://ann:hunter2@db:6432/shop?pool_max_conns=4&default_query_exec_mode=exec&encoding=utf8&pool=5",
        "host=db port = 6432 user=ann password='hunter2' dbname=shop",
    ],
)
def test_spellings_mean_the_same(text):
    dsn = parse_dsn(text)
    assert (str(dsn), dsn.url()) == ("postgresql://ann@db:6432/shop", "postgresql://ann:hunter2@db:6432/shop")
    assert "hunter2" not in repr(dsn)


@pytest.mark.parametrize("password", ["a@b", "a/b", "a#b", "a?b", "12/b", "a@b/c?d=e#f", "a:b", "100%", "%ff", "[a+b"])
@pytest.mark.parametrize("query", ["", "?application_name=ann@work"])
def test_unescaped_passwords(password, query):
    dsn = parse_dsn(f"postgresql://ann:{password}@db/shop{query}")
    assert (str(dsn), dsn.hosts()[0]["password"]) == ("postgresql://ann@db/shop", password)


def test_any_password_survives_either_notation():
    chance = random.Random(1)
    for _ in range(500):
        password = "".join(chance.choices("a1@/?#:%&=+ '\"\\é,[", k=chance.randint(1, 12)))
        escaped = password.replace("\\", "\\\\").replace("'", "\\'")
        assert keywords_of(f"postgres://ann:{quote(password, safe='')}@db/shop")["password"] == password
        assert keywords_of(parse_dsn(f"password='{escaped}' host=db").url())["password"] == password


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("postgresql://a:1,b:2/shop", [("a", 1), ("b", 2)]),
        ("postgresql+asyncpg://ann@/shop?host=a:1&host=b:2", [("a", 1), ("b", 2)]),
        ("host=a,b port=1", [("a", 1), ("b", 1)]),
        ("postgresql://[::1]:1,b/shop", [("::1", 1), ("b", None)]),
        ("postgresql:///shop?host=::1", [("::1", None)]),
        ("postgresql://%2Frun%2Fpg/shop", [("/run/pg", None)]),
        ("postgresql:///shop?host=/cloudsql/a:b:c", [("/cloudsql/a:b:c", None)]),
        ("postgresql:///shop", [(None, None)]),
    ],
)
def test_hosts(text, hosts):
    assert [(host.get("host"), int(host.get("port", 0)) or None) for host in parse_dsn(text).hosts()] == hosts


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("ssl=require", {"sslmode": "require"}),
        ("sslmode=no-verify", {"sslmode": "require"}),
        ("requiressl=1", {"sslmode": "require"}),
        ("channelBinding=require", {"sslmode": "verify-full"}),
        ("sslaccept=strict&sslcert=/ca", {"sslmode": "verify-full", "sslrootcert": "/ca"}),
        ("ssl=false", {"sslmode": "disable"}),
        ("ssl=true", {"sslmode": "verify-full"}),
        ("sslmode=require&channel_binding=require", {"sslmode": "verify-full"}),
        ("channel_binding=require&sslrootcert=/ca", {"sslmode": "verify-full", "sslrootcert": "/ca"}),
    ],
)
def test_security_options_are_never_weakened(query, options):
    assert keywords_of(f"postgresql://db?{query}") == {"host": "db"} | options


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "postgresql://"),
        ("mysql://ann:hunter2@db/shop", "postgresql://"),
        ("DATABASE_URL=postgresql://ann:hunter2@db/shop", "postgresql://"),
        ("postgresql://ann:hunter2/shop", "port"),
        ("postgresql://ann:hunter2@db:99999/shop", "port"),
        ("postgresql://ann:hunter2@db/my@shop", "%40"),
        ("postgresql://ann:hunter2%00@db/shop", "NUL"),
        ("password='hunter2 host=db", "host=..."),
        ("host=db password=my hunter2", "quotes"),
        ("host=a,b,c port=1,2", "2 ports for 3 hosts"),
        ("password=hunter2 sslmode=maybe", "sslmode"),
        ("password=hunter2 connect_timeout=soon", "connect_timeout"),
        ("password=hunter2 gssencmode=require", "gssencmode"),
        ("password=hunter2 require_auth=scram-sha-256", "require_auth"),
        ("password=hunter2 sslmode=disable channel_binding=require", "needs TLS"),
        ("password=hunter2 host=/run/pg channel_binding=require", "needs TLS"),
        ("password=hunter2 host=db hostaddr=127.0.0.1 sslmode=verify-full", "give only host"),
        ("password=hunter2 sslidentity=me.p12", "sslcert and sslkey"),
        ("password=hunter2 socketFactory=com.example.Factory", "function"),
        ("oauth_client_secret=hunter2", "function"),
        ("password=hunter2 sslmode=prefer ssl=require", "demands TLS"),
    ],
)
def test_a_malformed_dsn_is_refused_without_its_password(text, cause):
    with pytest.raises(InvalidArgument, match="listen_dsn") as raised:
        parse_dsn(text, "listen_dsn")
    assert cause in str(raised.value)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize("key", ["schema", "currentSchema", "search_path"])
def test_other_drivers_names_for_the_schema(key):
    assert keywords_of(f"postgresql://?{key}=jobs") == {"search_path": "jobs"}


def test_a_dsn_is_text():
    with pytest.raises(WrongType, match="database must be a DSN string, not bytes"):
        parse_dsn(b"postgresql://db/shop")
