"""Writes and reads a batch output's records: one a line, in the shape of OpenAI's batch output."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmfleet.batch.lines import LinePlace
from warmfleet.core.errors import ConfigError, InvalidRequestError, WarmfleetError
from warmfleet.dialects.errors import describe
from warmfleet.dialects.json_body import Json, decode_object, encode

_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([0-9]{1,18})")


class ForeignOutputError(ConfigError):
    """The output exists, and is not one that this job can resume."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} {reason}; choose another output, or pass --overwrite.")


@dataclass(frozen=True, slots=True)
class Record:
    """Holds one line of the output, and the row of the input that it is about."""

    row: int
    data: bytes  # the whole line
    error: str | None = None  # its message, unless the line was answered


def answer_record(place: LinePlace, request_id: str, body: Json) -> Record:
    """Returns the record of a line that was answered with `body`."""
    response = {"status_code": 200, "request_id": request_id, "body": body}
    return Record(place.row, _line(place, response, None))


def error_record(place: LinePlace, error: WarmfleetError) -> Record:
    """Returns the record of a line that failed, with the code that the HTTP API would give."""
    facts = describe(error)[1]["error"]
    if isinstance(error, InvalidRequestError) and error.field == "line":
        message = f"Line {place.number} {error.problem}"
        param = None
    else:
        message = f"Line {place.number}: {error}"
        param = facts["param"]
    shape = {"code": facts["code"], "message": message, "param": param, "line": place.number}
    return Record(place.row, _line(place, None, shape), message)


def _line(place: LinePlace, response: Json | None, error: Json | None) -> bytes:
    head = {"id": f"batch_req_{place.row}", "custom_id": place.custom_id}
    return encode(head | {"response": response, "error": error}) + b"\n"


def read_records(lines: Iterable[bytes], name: str) -> Iterator[Record]:
    """Yields the records of the output `name` that a resumed job keeps.

    They end at a line that a kill cut short, or at the failures that were not a line's own fault.
    Those are written last, so that they can be cut off and run again.
    """
    for number, data in enumerate(lines, start=1):
        # Someone else's file may be one line with no ending, so a first line must look like ours.
        may_be_ours = number > 1 or _START.startswith(data[: len(_START)])
        if may_be_ours and not data.endswith(b"\n"):
            return
        try:
            entry = decode_object(data)
        except InvalidRequestError:
            entry = {}
        row = _row_of(entry)
        match entry:
            case {"error": None} if row is not None:
                yield Record(row, data)
            case {"error": {"code": code, "message": str(message)}} if row is not None:
                if code == "server_error":
                    return
                yield Record(row, data, message)
            case _:
                reason = f"has something other than a record on line {number}"
                raise ForeignOutputError(name, reason)


def _row_of(entry: Json) -> int | None:
    """Returns the row that a record's `id` names, or None if it has no such id."""
    record_id = entry.get("id")
    found = _ID.fullmatch(record_id) if isinstance(record_id, str) else None
    return int(found[1]) if found else None
