"""The code in the README and the docs runs as it is shown."""

import re
import textwrap
from pathlib import Path

import pytest

import bikesched

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^( *)```python(?: title="([^"]+)")?\n(.*?)^\1```$', re.MULTILINE | re.DOTALL)

# Runs a file that has await at its top level as the main module, where pydantic can find its classes.
RUNNER = """
import ast, asyncio, sys
path = sys.argv[1]
code = compile(open(path, encoding="utf-8").read(), path, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (pending := eval(code, vars(sys.modules["__main__"]))) is not None:
    asyncio.run(pending)
"""


def blocks(page):
    return [(title, textwrap.dedent(code)) for _, title, code in BLOCK.findall(page.read_text())]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
async def test_the_code_on_a_page_runs(page, dsn, server_dsn, spawn, tmp_path):
    """Blocks with no title are one program. Those with a title are files beside it, and pytest runs the test files."""
    files = {}
    for title, code in blocks(page):
        name = title or "page.py"
        files[name] = files.get(name, "") + code + "\n"
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(code)
    commands = [("-c", RUNNER, "page.py")] if "page.py" in files else []
    if any(name.startswith("test_") for name in files):
        commands.append(("pytest", "-q", "-o", "asyncio_mode=auto", "-p", "no:cacheprovider"))
    assert commands, "nothing on this page is run"
    for command in commands:
        process = spawn(*command, env={"BIKESCHED_DSN": dsn, "BIKESCHED_TEST_DSN": server_dsn}, cwd=tmp_path)
        assert await process.wait(90) == 0, process.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in bikesched.__all__ if not re.search(rf"(bikesched\.|`){name}\b", reference)] == []


def test_the_architecture_page_names_only_what_exists():
    page, package = (ROOT / "docs" / "architecture.md").read_text(), Path(bikesched.__file__).parent
    paths = re.findall(r"`((?:_[a-z]+|tests)/[\w/.]*)`", page)
    assert len(paths) > 20
    assert [path for path in paths if not ((package / path).exists() or (package.parent / path).exists())] == []
    sql = "".join(file.read_text() for file in package.rglob("*.sql") if file.parent.name in ("functions", "tables"))
    assert [
        name for name in re.findall(r"`(bikesched_\w+)", page) if not re.search(rf"(FUNCTION|TABLE) {name} ?\(", sql)
    ] == []
