"""Helpers for the text of messages and pages."""


def plural(count: int, noun: str) -> str:
    """Such as "1 job" or "2,000 jobs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
