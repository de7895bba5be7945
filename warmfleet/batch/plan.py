"""Reads a batch file once, and gives its lines back in prefix order.

The lines wait in a temporary SQLite database, whose sort spills to disk. So memory stays flat,
whatever the number and the length of the lines.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from warmfleet.api.request import Request
from warmfleet.batch.lines import (
    CustomId,
    LinePlace,
    parse_line,
    prefix_key,
    read_call,
    take_custom_id,
)
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.textfile import Line
from warmfleet.dialects.call import check_model
from warmfleet.dialects.json_body import decode_object, encode
from warmfleet.dialects.translation import Translation

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -131072;  -- KiB, for the tables and again for the sort
CREATE TABLE ids (id BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE good (row INTEGER PRIMARY KEY, number INTEGER, key BLOB, text TEXT);
CREATE TABLE models (name BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE bad (row INTEGER PRIMARY KEY, number INTEGER, facts BLOB);
"""


@dataclass(frozen=True, slots=True)
class Item:
    """Holds a line that has a call. Its values have yet to be checked against the model."""

    place: LinePlace
    translation: Translation
    model: object  # as the line gave it

    def pick_model(self, own_names: Sequence[str], adapters: Collection[str]) -> None:
        """Directs the call to the adapter that the line names, if it names one.

        Raises `InvalidRequestError` if its model is neither an adapter nor one of `own_names`.
        """
        if isinstance(self.model, str) and self.model in adapters:
            self.translation.call.use_adapter(self.model)
        else:
            check_model(self.model, own_names)

    @property
    def requests(self) -> list[Request]:
        """Returns a request for each of the line's prompts."""
        return self.translation.call.requests


class Plan:
    """Sorts a file's lines into good and bad ones, and the good ones by their prefixes.

    Only a line's text and its sort key are stored, so a good line is parsed again when its turn
    comes. `defaults` fill in the fields that a line does not set.
    """

    def __init__(self, defaults: Mapping[str, object]) -> None:
        self.num_rows = 0
        self.num_bad = 0
        self._defaults = defaults
        self._digest = hashlib.sha256()
        self._db = sqlite3.connect("")  # Its file has no name, so even a kill leaves none behind.
        self._db.executescript(_SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._db.close()

    @property
    def digest(self) -> str:
        """Returns a digest of the lines' text: the same for any encoding and line ending."""
        return self._digest.hexdigest()

    def read(self, lines: Iterable[Line]) -> None:
        """Takes in all the lines. Call it once, before the methods below."""
        with _disk_errors():
            for line in lines:
                self.num_rows += 1
                self._digest.update(line.text.strip().encode() + b"\n")
                self._add(self.num_rows, line)

    def uses_model(self, model: str) -> bool:
        """Tells whether any line asks for this model or adapter."""
        with _disk_errors():
            return any(self._db.execute("SELECT 1 FROM models WHERE name = ?", (encode(model),)))

    def bad_lines(self) -> Iterator[tuple[LinePlace, InvalidRequestError]]:
        """Yields each line that could not be read, with its error, in the file's order."""
        with _disk_errors():
            for row, number, data in self._db.execute("SELECT * FROM bad ORDER BY row"):
                facts = decode_object(data)
                error = InvalidRequestError(facts["field"], facts["problem"])
                yield LinePlace(row, number, facts["id"]), error

    def items(self, is_done: Callable[[int], bool] = lambda row: False) -> Iterator[Item]:
        """Yields the good lines in prefix order, but for the rows that are done."""
        self._db.create_function("is_done", 1, is_done)
        query = "SELECT row, number, text FROM good WHERE NOT is_done(row) ORDER BY key, row"
        with _disk_errors():
            for row, number, text in self._db.execute(query):
                entry = decode_object(text)
                place = LinePlace(row, number, take_custom_id(entry, row))
                translation, model = read_call(entry, row, self._defaults)
                yield Item(place, translation, model)

    def _add(self, row: int, line: Line) -> None:
        """Stores one line, as a good or as a bad one."""
        custom_id = None
        try:
            entry = parse_line(line)
            custom_id = self._claim(take_custom_id(entry, row), line.number)
            translation, model = read_call(entry, row, self._defaults)
            key = prefix_key(translation.call.requests[0])
        except InvalidRequestError as error:
            self.num_bad += 1
            facts = encode({"id": custom_id, "field": error.field, "problem": error.problem})
            self._db.execute("INSERT INTO bad VALUES (?, ?, ?)", (row, line.number, facts))
        else:
            values = (row, line.number, key, line.text)
            self._db.execute("INSERT INTO good VALUES (?, ?, ?, ?)", values)
            if isinstance(model, str):
                self._db.execute("INSERT OR IGNORE INTO models VALUES (?)", (encode(model),))

    def _claim(self, custom_id: CustomId, number: int) -> CustomId:
        """Reserves an id for line `number` and returns it, unless an earlier line has it."""
        key = encode(custom_id)
        if self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number)).rowcount:
            return custom_id
        [(first,)] = self._db.execute("SELECT number FROM ids WHERE id = ?", (key,))
        raise InvalidRequestError("custom_id", f"{custom_id!r} repeats that of line {first}.")


@contextmanager
def _disk_errors() -> Iterator[None]:
    """Turns SQLite's failure, which mostly means a full disk, into a `ConfigError`."""
    try:
        yield
    except sqlite3.OperationalError as error:
        hint = "point TMPDIR at a folder with room for four times the input"
        raise ConfigError(f"Cannot sort the input ({error}); {hint}.") from None
