"""Pytest loads the plugin wherever bikesched is installed. `nox -s old_pytest` tries real old versions."""

import pytest

SETUPS = {
    "pytest-asyncio before 0.24, which has no loop_scope": (
        "import pytest\ndef fixture(function=None, **options): return pytest.fixture(function, **options)",
        ["-ppytest_asyncio"],
    ),
    "pytest-asyncio before 0.17, which has no fixture": ("", ["-ppytest_asyncio"]),
    "a pytest-asyncio that is turned off because it does not load": ("raise AttributeError", []),
    "no pytest-asyncio": ("raise ImportError", []),
}


@pytest.mark.parametrize(("pytest_asyncio", "options"), SETUPS.values(), ids=SETUPS)
async def test_a_projects_own_tests_run(pytest_asyncio, options, tmp_path, spawn):
    (tmp_path / "pytest_asyncio.py").write_text(pytest_asyncio)
    (tmp_path / "test_own.py").write_text(
        "def test_it(pytestconfig): assert pytestconfig.pluginmanager.has_plugin('bikesched')"
    )
    process = spawn("pytest", "-Werror", "-pno:asyncio", *options, cwd=tmp_path)
    assert await process.wait(60) == 0
    assert "1 passed" in process.output
