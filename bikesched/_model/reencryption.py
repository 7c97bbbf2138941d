"""What `admin.reencrypt()` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reencryption:
    """What one call of `admin.reencrypt()` did.

    Attributes:
        rewritten: How many stored fields it has encrypted with the first key.
        left: How many values may still be under another key, or unencrypted. They were locked or could not be read,
            or a process is still writing with an old key.
        missing_keys: The ids of the keys that stored values need, and that this process lacks.
    """

    rewritten: int
    left: int
    missing_keys: tuple[str, ...]

    @property
    def done(self) -> bool:
        """Whether its last pass over the tables found nothing that needs another key than the first."""
        return self.left == 0
