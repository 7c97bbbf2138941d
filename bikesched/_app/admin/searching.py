"""What a person may mean by the text in a search field."""

from __future__ import annotations

import re

from bikesched._store.admin import SearchTerms

_SEPARATORS = ("-", "_", ":", "/", " ", "")


def search_terms(text: str) -> SearchTerms:
    words = [word for word in re.split(r"[\s#]+", text) if word] or [text]
    spellings = [separator.join(words) for separator in _SEPARATORS]
    number = next((word for word in reversed(words) if re.fullmatch("[0-9]+", word)), None)
    if number is not None:
        spellings.append(number)
    return SearchTerms(
        text,
        *_ends_of_id(text.removeprefix("#").lower()),
        spellings=sorted({*spellings, *map(str.lower, spellings)} - {text}),
        number=number,
        patterns=["%" + re.sub(r"[\\%_]", r"\\\g<0>", word) + "%" for word in words],
    )


def _ends_of_id(text: str) -> tuple[str | None, str]:
    """The start and end of the ids that a short id, an id or the start of one stands for."""
    if short := re.fullmatch("([0-9a-f]{8})-([0-9a-f]{6})", text):
        return short[1], short[2]
    digits = text.replace("-", "")
    return digits if re.fullmatch("[0-9a-f]{8,32}", digits) else None, ""
