"""The example shop, and the page that quotes it."""

import re
import textwrap
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
SHOP = DOCS / "examples" / "django_shop"


async def test_the_shops_tests_pass(spawn, environment):
    process = spawn("pytest", "-q", "-p", "no:cacheprovider", env=environment, cwd=SHOP)
    assert await process.wait(110) == 0, process.output


def test_the_page_shows_only_the_shops_code():
    blocks = re.findall(r'^```py title="([^"]+)"\n(.*?)^```$', (DOCS / "django.md").read_text(), re.M | re.S)
    assert len(blocks) >= 5
    for name, code in blocks:
        source = (SHOP / name).read_text()
        for part in re.split(r"\n\n+", code.strip()):
            assert part in source or textwrap.indent(part, "    ") in source, f"{name} lacks:\n{part}"
