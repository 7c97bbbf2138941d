"""Plain `nox` runs the tests, the linters and the type checker. `nox --list` shows the other sessions."""

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["tests", "old_pytest", "lint", "types"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
RESTATE_SERVER = "@restatedev/restate-server@1.8"


def install(session: nox.Session, group: str) -> None:
    """Install bikesched with every extra, and one dependency group."""
    session.install("-e", ".[all]", *nox.project.dependency_groups(PROJECT, group))


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests on a real PostgreSQL. Arguments after -- go to pytest."""
    install(session, "test")
    # The tests wait for half of their time, so it takes four workers to keep two cores busy.
    session.run("pytest", "-n", "4", "--dist", "worksteal", *session.posargs)


@nox.session
def old_pytest(session: nox.Session) -> None:
    """Check that the plugin works in a project whose pytest is older than the `pytest` extra asks for."""
    session.install(
        "-e", ".[postgres]", "pytest==7.4.*", "pluggy==1.0.*", "pytest-asyncio==0.23.*", "pytest-timeout<2.4"
    )
    session.run("pytest", "tests/testing/test_plugin.py", "-k", "strict")


@nox.session(python="3.12")  # Django 6 needs it
def django6(session: nox.Session) -> None:
    """Run the tests of Django on version 6. On Python 3.11, `tests` runs them on 5.2 with the backport of its tasks."""
    install(session, "test")
    session.install("django>=6")
    connections = "tests/integrations/test_psycopg.py", "tests/integrations/test_blocking_transactions.py"
    session.run("pytest", "tests/django", *connections, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the layers."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Check the package's types."""
    install(session, "types")
    session.run("mypy", "--strict", "--package", "bikesched")


@nox.session(python="3.12")  # oban and Django 6 need it
def bench(session: nox.Session) -> None:
    """Race bikesched against its peers. It needs npm and redis-server. Arguments after -- go to the benchmarks."""
    install(session, "bench")
    folder = session.cache_dir / "restate"
    # Its only install script reports the installation to its makers.
    options = "--no-save", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"
    session.run_install("npm", "install", "--prefix", str(folder), *options, RESTATE_SERVER, external=True)
    session.run("python", "-m", "benchmarks", *session.posargs, env={"BIKESCHED_BENCH_RESTATE": str(folder.resolve())})


@nox.session
def solo(session: nox.Session) -> None:
    """Measure bikesched alone, on unusual inputs and large tables. Arguments after -- name the measurements."""
    install(session, "test")
    session.run("python", "-m", "benchmarks.solo", *session.posargs)


@nox.session
def stress(session: nox.Session) -> None:
    """Break nodes, networks and servers under load, and check that nothing is lost. Arguments name the scenarios."""
    install(session, "test")
    session.run("python", "-m", "tests.stress", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the docs as a site, in site/."""
    install(session, "docs")
    session.run("zensical", "build", "--strict", "--config-file", ".mkdocs.yml")
