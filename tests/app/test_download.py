"""Downloading PostgreSQL, from a local channel whose packages hold programs that only print their version."""

import hashlib
import io
import json
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import platformdirs
import pytest

from bikesched import DatabaseError, Embedded, MissingExtra
from bikesched._embedded import binaries, cache
from bikesched._embedded.binaries import plan_server
from tests.support.waiting import until

DOWNLOAD = "import sys; from bikesched._embedded import cache; cache.CHANNEL = sys.argv[1]; cache.cached_binaries(18)"


def program(major):
    return f"#!/bin/sh\necho 'postgres (PostgreSQL) {major}.1'\n"


def package(major):
    """The archive, and its entry in the channel's index."""
    entry = {"name": "postgresql", "version": f"{major}.1", "build": "0", "build_number": 0, "subdir": "noarch"}
    programs = {"bin/postgres": program(major), "bin/initdb": program(major)}
    paths = {"paths_version": 1, "paths": [{"_path": name, "path_type": "hardlink"} for name in programs]}
    files = programs | {"info/index.json": json.dumps(entry), "info/paths.json": json.dumps(paths)}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:bz2") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue(), entry | {"sha256": hashlib.sha256(archive.getvalue()).hexdigest()}


class Channel(ThreadingHTTPServer):
    """While `flowing` is clear, a package stops half way."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), ChannelHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/channel"
        self.downloads = []
        self.flowing = threading.Event()
        self.flowing.set()
        packages = {f"postgresql-{major}.1-0.tar.bz2": package(major) for major in (16, 18)}
        index = {"packages": {name: entry for name, (_, entry) in packages.items()}}
        self.files = {name: archive for name, (archive, _) in packages.items()}
        self.files["repodata.json"] = json.dumps(index).encode()


class ChannelHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/channel/noarch/")
        if (body := self.server.files.get(name)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        if name.startswith("postgresql"):
            self.server.downloads.append(name)
            self.server.flowing.wait()
        return self.wfile.write(body[len(body) // 2 :])

    def do_HEAD(self):
        self.send_error(404)


@pytest.fixture(autouse=True)
def channel(monkeypatch):
    """A machine with no PostgreSQL and an empty cache."""
    # Not tmp_path, which the server's user cannot enter when the tests run as root.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, Channel() as server:
        os.chmod(home, 0o755)
        monkeypatch.setenv("XDG_CACHE_HOME", f"{home}/cache")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("BIKESCHED_POSTGRES_BIN", raising=False)
        monkeypatch.setattr(binaries, "_machine_folders", list)
        monkeypatch.setattr(cache, "CHANNEL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.flowing.set()
        server.shutdown()


@pytest.fixture
def data(tmp_path):
    return tmp_path / "embedded/data"


def made_by(version, data):
    data.mkdir(parents=True)
    (data / "PG_VERSION").write_text(f"{version}\n")
    return data


def test_callers_at_once_share_one_download_and_later_ones_are_silent(channel, data, capfd):
    with ThreadPoolExecutor() as threads:
        (plan,) = set(threads.map(plan_server, [data] * 3))
    assert Path(plan.binaries).is_relative_to(os.environ["XDG_CACHE_HOME"])
    assert "downloading PostgreSQL 18" in capfd.readouterr().err
    assert plan_server(data) == plan
    assert capfd.readouterr().err == ""
    assert channel.downloads == ["postgresql-18.1-0.tar.bz2"]


def test_existing_data_gets_its_own_version_whatever_the_umask(data):
    before = os.umask(0o077)
    try:
        plan = plan_server(made_by(16, data))
    finally:
        os.umask(before)
    assert Path(plan.binaries, "postgres").read_text() == program(16)


def test_the_machines_postgres_comes_first_if_it_can_open_the_data(channel, data, monkeypatch):
    installed = Path(os.environ["XDG_CACHE_HOME"]).parent
    for name in ("postgres", "initdb"):
        (installed / name).write_text(program(15))
        (installed / name).chmod(0o755)
    monkeypatch.setattr(binaries, "_machine_folders", lambda: [installed])
    assert plan_server(data).binaries == str(installed)
    assert channel.downloads == []
    assert Path(plan_server(made_by(18, data)).binaries, "postgres").read_text() == program(18)


async def test_an_interrupted_download_is_done_again(channel, data, spawn):
    channel.flowing.clear()
    process = spawn("-c", DOWNLOAD, channel.url)
    await until(lambda: channel.downloads, 60)
    process.interrupt()
    assert await process.wait() != 0
    channel.flowing.set()
    assert Path(plan_server(data).binaries, "postgres").read_text() == program(18)
    assert len(channel.downloads) == 2


def test_a_stalled_download_says_what_to_install(channel, data, monkeypatch):
    channel.flowing.clear()
    monkeypatch.setattr(cache, "STALL_TIMEOUT", 0.5)
    with pytest.raises(DatabaseError, match=r"nothing arrived for 0.5 s.* install postgresql"):
        plan_server(data)


def test_no_network_says_what_to_install(channel, data):
    channel.shutdown()
    channel.server_close()
    with pytest.raises(DatabaseError, match=r"needs PostgreSQL 16.*download .* failed.* install postgresql.16"):
        plan_server(made_by(16, data))


def test_a_damaged_download_says_what_to_delete(data):
    programs = Path(plan_server(data).binaries)
    (programs / "postgres").unlink()
    with pytest.raises(DatabaseError, match="delete it to download it again") as raised:
        plan_server(data)
    assert f"{programs.parent} does not run" in str(raised.value)
    shutil.rmtree(programs.parent)
    assert plan_server(data).binaries == str(programs)


@pytest.mark.parametrize(("version", "message"), [(99, "needs PostgreSQL 99"), (9.6, "holds '9.6'"), ("", "holds ''")])
def test_data_that_no_version_opens_is_left_alone(tmp_path, data, version, message):
    made_by(version, data)
    with pytest.raises(DatabaseError, match=message), Embedded(tmp_path).running_sync():
        pass
    assert os.listdir(data) == ["PG_VERSION"]


def test_without_the_extra_it_is_named(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(MissingExtra, match=r"bikesched\[postgres\]"):
        plan_server(data)


@pytest.mark.skipif(sys.platform != "linux", reason="musl is a C library for Linux")
def test_on_musl_nothing_is_downloaded(channel, data, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    with pytest.raises(DatabaseError, match=r"need glibc.*apk add postgresql"):
        plan_server(data)
    assert channel.downloads == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs the server as another user")
@pytest.mark.parametrize(("mode", "owner"), [(0o700, 0), (0o755, 12345)])
def test_root_uses_the_systems_cache_if_its_home_is_closed_or_another_users(mode, owner):
    home = Path(os.environ["XDG_CACHE_HOME"]).parent
    home.chmod(mode)
    os.chown(home, owner, -1)
    assert cache._cache_folder() == platformdirs.site_cache_path("bikesched")
