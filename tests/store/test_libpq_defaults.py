"""Each of libpq's variables and parameters means what it means to libpq, or is refused."""

import os
import ssl

import asyncpg
import pytest
from psycopg import pq

from bikesched import DatabaseError, Embedded, InvalidArgument
from bikesched._store.dsn import parse_dsn
from tests.support.databases import dsn_with, keywords_of

LIBPQ = {option.keyword.decode(): (option.envvar or b"").decode() for option in pq.Conninfo.get_defaults()}
REFUSED = {
    "gssencmode": "require",
    "gssdelegation": "1",
    "require_auth": "scram-sha-256",
    "requirepeer": "postgres",
    "sslcertmode": "require",
    "sslcrldir": "/crl",
    "sslsni": "0",
    "min_protocol_version": "3.2",
    "replication": "database",
} | {keyword: "x" for keyword in LIBPQ if keyword.startswith(("oauth_", "scram_", "sslkeylog"))}


@pytest.fixture(autouse=True)
def environment(server_dsn, monkeypatch, tmp_path):
    """No PG* variables and an empty home folder."""
    with monkeypatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path))
        yield patch


async def settings_on(dsn, *names):
    connection = await parse_dsn(dsn).connect()
    try:
        return [await connection.fetchval(f"SHOW {name}") for name in names]
    finally:
        await connection.close()


async def test_no_parameter_of_libpq_is_taken_for_a_server_setting(proxy, tmp_path):
    (tmp_path / ".pg_service.conf").write_text("[shop]\n")
    harmless = {option.keyword.decode(): (option.compiled or b"").decode() for option in pq.Conninfo.get_defaults()}
    harmless |= dict.fromkeys((key for key in LIBPQ if key.startswith(("keepalives", "tcp_", "connect_"))), "1")
    harmless |= {key: str(tmp_path / "absent") for key in ("passfile", "sslcert", "sslkey", "sslrootcert", "sslcrl")}
    harmless |= {"service": "shop", "hostaddr": "127.0.0.1", "client_encoding": "LATIN1", "gsslib": "gssapi"}
    harmless |= {"sslpassword": "x", "ssl_max_protocol_version": "TLSv1.3", "max_protocol_version": "latest"}
    harmless |= {"application_name": "shop", "fallback_application_name": "other", "options": "-cgeqo=off"}
    harmless |= {"password": "x"} | keywords_of(proxy.dsn)
    assert {keyword for keyword, value in harmless.items() if not value} <= REFUSED.keys()
    text = " ".join(f"{keyword}='{value}'" for keyword, value in harmless.items())
    assert await settings_on(text, "application_name", "geqo") == ["shop", "off"]


@pytest.mark.parametrize(("keyword", "value"), REFUSED.items())
async def test_what_cannot_be_honoured_is_refused_wherever_it_is_written(environment, tmp_path, keyword, value):
    with pytest.raises(InvalidArgument, match=keyword):
        parse_dsn(f"{keyword}={value}")
    (tmp_path / ".pg_service.conf").write_text(f"[shop]\n{keyword}={value}\n")
    with pytest.raises(DatabaseError, match=keyword):
        await parse_dsn(f"host={tmp_path} service=shop").connect()
    if variable := LIBPQ.get(keyword):
        environment.setenv(variable, value)
        with pytest.raises(DatabaseError, match=variable):
            await parse_dsn(f"host={tmp_path}").connect()


@pytest.mark.parametrize(
    "setting", ["PGREQUIRESSL=1", "PGCHANNELBINDING=require", "PGSSLMODE=require", "PGSSLROOTCERT=system"]
)
async def test_a_variable_that_demands_tls_gets_no_plain_connection(proxy, environment, setting):
    dsn = parse_dsn(dsn_with(proxy.dsn, sslmode=None))
    with environment.context() as patch, pytest.raises(DatabaseError, match=r"SSL|certificate"):
        patch.setenv(*setting.split("="))
        await dsn.connect()


async def test_variables_reach_the_server_unless_the_dsn_says_otherwise(dsn, environment):
    variables = {"PGOPTIONS": "-c work_mem=7MB", "PGAPPNAME": "shop", "PGTZ": "Asia/Tokyo", "PGDATESTYLE": "SQL, DMY"}
    with environment.context() as patch:
        for name, value in (variables | {"PGGEQO": "default"}).items():
            patch.setenv(name, value)
        shown = await settings_on(dsn, "work_mem", "application_name", "timezone", "datestyle", "geqo")
        assert shown == ["7MB", "shop", "Asia/Tokyo", "SQL, DMY", "on"]
        assert await settings_on(dsn_with(dsn, application_name="own"), "application_name") == ["own"]
        assert keywords_of("options=''").get("options") is None


def test_the_dsn_comes_before_its_service_and_that_before_the_environment(environment, tmp_path):
    (tmp_path / "pg_service.conf").write_text(
        "[other]\nuser=no\n\n[shop]\n# a comment\n  host=a,b\nport=1\nport=2\npassword=100%=\nuser=ann\n[z]\ndbname=no"
    )
    for name, value in {"PGSYSCONFDIR": tmp_path, "PGSERVICE": "shop", "PGHOST": "c", "PGAPPNAME": "app"}.items():
        environment.setenv(name, str(value))
    common = {"port": "1", "user": "bob", "password": "100%=", "application_name": "app"}
    assert parse_dsn("postgresql://bob@").hosts() == [common | {"host": "a"}, common | {"host": "b"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[other]\n", "not defined"), ("[shop]\nhunter2\n", "line 2"), ("[shop]\nservice=a", "line 2")],
)
async def test_a_service_that_cannot_be_read_is_not_skipped(environment, tmp_path, content, cause):
    (tmp_path / "services").write_text(content)
    environment.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    with pytest.raises(DatabaseError, match=cause) as raised:
        await parse_dsn(f"host={tmp_path} service=shop").connect()
    assert "hunter2" not in str(raised.value)


async def test_the_login_comes_from_the_environment(proxy, environment):
    keywords = keywords_of(proxy.dsn)
    with environment.context() as patch:
        for keyword, value in keywords.items():
            patch.setenv(LIBPQ[keyword], value)
        connection = await parse_dsn("postgresql://").connect()
    assert tuple(await connection.fetchrow("SELECT user, current_database()")) == (keywords["user"], keywords["dbname"])
    await connection.close()


@pytest.mark.parametrize(
    ("more", "own_roots", "trusted"),
    [
        ("", False, "system"),
        ("sslcert=/me", False, "system"),
        ("", True, "own"),
        ("sslrootcert=system", True, "system"),
    ],
)
async def test_verify_full_uses_the_systems_roots_if_there_are_no_others(
    environment, tmp_path, more, own_roots, trusted
):
    async def connect(dsn, **arguments):
        return dsn, arguments.get("ssl")

    environment.setattr(asyncpg, "connect", connect)
    if own_roots:
        (tmp_path / ".postgresql").mkdir()
        (tmp_path / ".postgresql/root.crt").touch()
    url, tls = await parse_dsn(f"host={tmp_path.name} sslmode=verify-full {more}").connect()
    paths, passed = ssl.get_default_verify_paths(), keywords_of(url)
    assert passed["sslmode"] == "verify-full"
    system = tls is True or passed.get("sslrootcert") == (paths.cafile or paths.openssl_cafile)
    assert system == (trusted == "system")


async def test_variables_for_another_server_do_not_affect_an_embedded_one(make_node, environment, tmp_path):
    environment.undo()
    with environment.context() as patch:
        for setting in ("PGCHANNELBINDING=require", "PGSERVICE=absent", "PGSSLNEGOTIATION=direct"):
            patch.setenv(*setting.split("="))
        async with make_node(Embedded(tmp_path / "data"), work=False) as node:
            assert (await node.schedule("echo")).created
