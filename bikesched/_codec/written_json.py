"""A payload as somebody typed it into a form or a command."""

from __future__ import annotations

import json
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from bikesched._base.errors import InvalidArgument
from bikesched._codec.serialization import JsonSerializer


def load_written(text: str, annotation: object) -> object:
    """Parse typed-in JSON. Without an annotation a fraction becomes a float, and is refused if that would round it."""
    value = JsonSerializer().load(text, annotation)
    if annotation is Any:
        json.loads(text, parse_float=_refuse_rounding)
    return value


def _refuse_rounding(number: str) -> None:
    with suppress(InvalidOperation):  # the exponent is too large even for a Decimal
        if Decimal(repr(float(number))) == Decimal(number):
            return
    raise InvalidArgument(f"the number {number:.60} would be rounded; put it in quotes")
