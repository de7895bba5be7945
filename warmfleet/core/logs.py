"""Writes structured logs: one JSON object a line, on standard error."""

import json
import logging
from datetime import UTC, datetime

# The attributes that every log record has, as against those given with `extra`.
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
# Every request writes a line, and `json.dumps` would build an encoder for each.
_ENCODER = json.JSONEncoder(default=str, check_circular=False)


class JsonFormatter(logging.Formatter):
    """Formats a record as JSON, with a field for each of its `extra` values.

    JSON escapes line breaks, so text that came from a user cannot forge a line of the log.
    """

    def __init__(self, **context: object) -> None:
        super().__init__()
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **self._context,
        }
        for name, value in vars(record).items():
            if name not in _STANDARD and not name.startswith("_"):  # Ray adds private attributes.
                fields[name] = value
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return _ENCODER.encode(fields)


def configure_logs(level: str, **context: object) -> None:
    """Sends warmfleet's logs to standard error as JSON, with `context` added to every line.

    Call it only in a process that warmfleet owns: a user's program configures its own logs.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(**context))
    logger = logging.getLogger("warmfleet")
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False
