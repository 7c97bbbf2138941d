"""A stream's last items, as a job's page shows them."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import groupby

from bikesched import StreamInfo
from bikesched.web._templates import LONGEST_VALUE

RECENT_ITEMS = 1000


def passages(stream: StreamInfo) -> list[tuple[str, str]]:
    """A step and its text for each run of that step's items. Strings are joined, since they are mostly tokens."""
    found = []
    for step, items in groupby(stream.recent, lambda item: item.step):
        text = "".join(_shown(item.value, joined=stream.keep is None) for item in items)
        found.append((step, text if len(text) <= LONGEST_VALUE else f"…{text[-LONGEST_VALUE:]}"))
    return found


def _shown(stored: str, joined: bool) -> str:
    if joined and stored.startswith('"'):
        with suppress(ValueError):  # a serializer of the user's own need not write JSON
            return str(json.loads(stored)).encode(errors="backslashreplace").decode()
    return f"{stored}\n"
