"""How a worker logs."""

import logging
from enum import StrEnum

from bikesched import LogFilter
from bikesched._cli.output import printable


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def configure_logging(level: LogLevel) -> None:
    """Logging that the application has set up stays as it is."""
    handler = logging.StreamHandler()
    handler.addFilter(LogFilter())
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s [%(process)d] %(name)s: %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        context = [str(part) for name in ("job_name", "job_id", "step") if (part := getattr(record, name, None))]
        return super().formatMessage(record) + (f" ({' '.join(context)})" if context else "")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), lines=True)
