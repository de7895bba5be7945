"""The output's format: one JSON record a line, in the shape of OpenAI's batch output."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmfleet.batch.lines import LinePlace
from warmfleet.core.errors import ConfigError, InvalidRequestError, WarmfleetError
from warmfleet.openai_api.codec import Json, decode_object, encode
from warmfleet.openai_api.errors import describe

_START = b'{"id":"batch_req_'
_ID = re.compile(r"batch_req_([0-9]{1,18})")


class ForeignOutputError(ConfigError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} {reason}; choose another output, or pass --overwrite.")


@dataclass(frozen=True, slots=True)
class Record:
    row: int
    data: bytes  # the whole line
    error: str | None = None


def answer_record(place: LinePlace, request_id: str, body: Json) -> Record:
    response = {"status_code": 200, "request_id": request_id, "body": body}
    return Record(place.row, _line(place, response, None))


def error_record(place: LinePlace, error: WarmfleetError) -> Record:
    facts = describe(error)[1]["error"]
    if isinstance(error, InvalidRequestError) and error.field == "line":
        message, param = f"Line {place.number} {error.problem}", None
    else:
        message, param = f"Line {place.number}: {error}", facts["param"]
    shape = {"code": facts["code"], "message": message, "param": param, "line": place.number}
    return Record(place.row, _line(place, None, shape), message)


def _line(place: LinePlace, response: Json | None, error: Json | None) -> bytes:
    head = {"id": f"batch_req_{place.row}", "custom_id": place.custom_id}
    return encode(head | {"response": response, "error": error}) + b"\n"


def read_records(lines: Iterable[bytes], name: str) -> Iterator[Record]:
    """The records that a resumed job keeps.

    They end at a line that a kill cut short, or at the failures that were not a line's own fault.
    Those are written last, so that they can be cut off and run again.
    """
    for number, data in enumerate(lines, start=1):
        if not data.endswith(b"\n") and (number > 1 or _START.startswith(data[: len(_START)])):
            return
        try:
            entry = decode_object(data)
        except InvalidRequestError:
            entry = {}
        match entry:
            case {"id": str(text), "error": None} if found := _ID.fullmatch(text):
                yield Record(int(found[1]), data)
            case {"id": str(text), "error": {"code": code, "message": str(message)}} if (
                found := _ID.fullmatch(text)
            ):
                if code == "server_error":
                    return
                yield Record(int(found[1]), data, message)
            case _:
                raise ForeignOutputError(
                    name, f"has something other than a record on line {number}"
                )
