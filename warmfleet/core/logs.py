"""Structured logs: one JSON object a line, on standard error."""

import json
import logging
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _is_fact(name: str) -> bool:
    return name not in _STANDARD and not name.startswith("_")  # Ray adds private attributes.


class JsonFormatter(logging.Formatter):
    """Writes a record's `extra` facts as fields. JSON keeps users' text from forging a line."""

    def __init__(self, **context: object) -> None:
        super().__init__()
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **self._context,
            **{name: value for name, value in vars(record).items() if _is_fact(name)},
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def configure_logs(level: str, **context: object) -> None:
    """For processes that warmfleet owns. `context` is added to every line."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(**context))
    logger = logging.getLogger("warmfleet")
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
