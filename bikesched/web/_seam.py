"""All that the web UI needs beyond bikesched's public API."""

from __future__ import annotations

from bikesched._app.admin.admin import ACTS_ON
from bikesched._app.admin.records import EXACT_UP_TO
from bikesched._app.bikesched import payload_type_of
from bikesched._base import arguments as check
from bikesched._codec.written_json import load_written
from bikesched._store.admin import Action

__all__ = ["ACTS_ON", "EXACT_UP_TO", "Action", "check", "load_written", "payload_type_of"]
