import re
from pathlib import Path

from tests.stress.scenarios import SCENARIOS

TESTS = Path(__file__).parents[1]


def test_the_page_cites_every_scenario_and_only_what_exists():
    page = (TESTS.parent / "docs" / "guarantees.md").read_text().partition("## The stress suite")[0]
    last_cells = [line.split("|")[-2] for line in page.splitlines() if line.startswith("|")]
    cited = set(re.findall(r"`(.+?)`", " ".join(last_cells)))
    files = {name for name in cited if name.endswith(".py")}
    assert cited - files == SCENARIOS.keys()
    assert [name for name in files if not (TESTS / name).exists()] == []
