import importlib
import sys

import pytest

from bikesched import MissingExtra

LIBRARIES = {
    "aiohttp", "alembic", "cronsim", "django", "django_tasks", "fastapi", "jinja2", "opentelemetry", "platformdirs",
    "prometheus_client", "psycopg", "pydantic_ai", "pytest", "rattler", "rich", "sqlalchemy", "starlette", "typer",
    "uvicorn", "watchfiles", "cryptography",
}  # fmt: skip


async def test_importing_bikesched_loads_no_extra(spawn):
    process = spawn("-c", "import sys, bikesched; bikesched.Bikesched().sync; print(*sys.modules)")
    assert await process.wait(60) == 0
    loaded = set(process.output.split())
    assert "asyncpg" in loaded
    assert not loaded & LIBRARIES


@pytest.mark.parametrize(
    ("extra", "library"),
    [
        ("alembic", "alembic"),
        ("django", "django"),
        ("opentelemetry", "opentelemetry"),
        ("prometheus", "prometheus_client"),
        ("pydantic-ai", "pydantic_ai"),
    ],
)
def test_a_missing_extra_is_one_line_with_the_install_command(monkeypatch, extra, library):
    module = f"bikesched.contrib.{extra.replace('-', '_')}"
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(MissingExtra) as raised:
        importlib.import_module(module)
    assert str(raised.value) == f'{module} needs the "{extra}" extra: pip install "bikesched[{extra}]"'
