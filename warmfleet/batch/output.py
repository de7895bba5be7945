"""Keeps a job's output: which rows it has already, and whether they belong to this job."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from warmfleet.api.results import ModelInfo
from warmfleet.batch.location import Location
from warmfleet.batch.records import ForeignOutputError, Record
from warmfleet.batch.store import STATE_SUFFIX, FileStore, PartsStore, Store
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import Json, decode_object, encode

# Of the records, the state file and the parts together. Version 1 differs only in its state, whose
# fingerprint is made from samples of a large model, and which has no `settings_digest`.
FORMAT_VERSION = 2

_ERRORS_KEPT = 5
# The facts that a resumed job must share with its first run, and how to say that one differs.
_CHANGES = {
    "input_sha256": "from another input",
    "model_fingerprint": "by another model",
    "adapters": "with other adapters",
    "chat_template_sha256": "with another --chat-template",
    "settings_digest": "with another chat template or generation config",
    "max_tokens": "with another --max-tokens",
    "temperature": "with another --temperature",
}


@dataclass(slots=True)
class Tally:
    """Counts answers and errors, and keeps the first few errors for the summary."""

    answers: int = 0
    errors: int = 0
    first_errors: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        """Returns how many lines have been counted."""
        return self.answers + self.errors

    def add(self, error: str | None) -> None:
        """Counts one line: with its error's message, or with None if it was good."""
        if error is None:
            self.answers += 1
            return
        self.errors += 1
        if len(self.first_errors) < _ERRORS_KEPT:
            self.first_errors.append(error)

    def error_lines(self) -> Iterator[str]:
        """Yields the lines of the summary that list the errors."""
        for message in self.first_errors:  # They quote the file, which must not steer a terminal.
            yield "  " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
        if more := self.errors - len(self.first_errors):
            yield f"  and {more:,} more."


class Output:
    """Resumes and writes one job's output, and holds it against other jobs until it is closed.

    Call `recover`, `migrate`, `begin`, `write` and `finish`, in that order. Nothing is changed
    before `begin`.
    """

    def __init__(self, location: Location, say: Callable[[str], None]) -> None:
        self.tally = Tally()
        self._location = location
        self._earlier_rows: set[int] = set()
        self._state: Json | None = None  # of the job that is being resumed
        self._is_migrated = False
        with location.errors("write"):
            self._store: Store = (
                FileStore(location) if location.local else PartsStore(location, say)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()

    @property
    def num_earlier(self) -> int:
        """Returns how many rows earlier runs finished."""
        return len(self._earlier_rows)

    def had(self, row: int) -> bool:
        """Tells whether an earlier run finished this row."""
        return row in self._earlier_rows

    def recover(self) -> None:
        """Reads what earlier runs left. An output with no answer in it is started afresh."""
        with self._location.errors("read"):
            if self._store.is_empty():
                return
            state = self._read_state()
            tally = Tally()
            rows = set()
            for record in self._store.recover():
                tally.add(record.error)
                rows.add(record.row)
        if tally.answers:
            self._state = state
            self.tally = tally
            self._earlier_rows = rows

    def migrate(self, model: ModelInfo) -> None:
        """Brings a state of version 1 up to date in memory. `begin` stores it if the job goes on.

        Such a state cannot say more about its model than it recorded. So `model` is taken to be the
        job's if that much agrees, and every later run is held to all of it.
        """
        if self._state is None or self._state["version"] == FORMAT_VERSION:
            return
        if self._state.get("model_fingerprint") == model.sampled_fingerprint:
            self._state["model_fingerprint"] = model.fingerprint
        self._state["settings_digest"] = model.settings_digest
        self._is_migrated = True

    def check(self, facts: Mapping[str, object]) -> None:
        """Refuses to mix this job's answers with those of a job that differs in `facts`."""
        if not self._state:
            return
        for name, how in _CHANGES.items():
            if name in facts and self._state.get(name) != facts[name]:
                raise ForeignOutputError(self._location.name, f"was written {how}")

    def begin(self, facts: Mapping[str, object]) -> None:
        """Goes on after the recovered records, or else empties the output and stores `facts`."""
        self.check(facts)
        state = encode({"version": FORMAT_VERSION, **facts}) + b"\n"
        with self._location.errors("write"):
            self._store.begin(None if self._state else state)
            if self._is_migrated:
                self._store.replace_state(state)

    def write(self, record: Record) -> None:
        """Appends a record, and counts it."""
        with self._location.errors("write"):
            self._store.append(record.data)
        self.tally.add(record.error)

    def finish(self) -> None:
        """Makes the output whole and durable."""
        with self._location.errors("write"):
            self._store.finish()

    def _read_state(self) -> Json:
        """Reads the state file of an output that is not empty, which must have a valid one."""
        name = self._location.name
        data = self._store.read_state()
        if data is None:
            raise ForeignOutputError(name, f"exists, and has no {STATE_SUFFIX} file to resume from")
        try:
            state = decode_object(data)
        except InvalidRequestError:
            raise ForeignOutputError(name, f"has a damaged {STATE_SUFFIX} file") from None
        version = state.get("version")
        if version not in (1, FORMAT_VERSION):
            reason = f"is in format {version!r}, and this warmfleet resumes up to {FORMAT_VERSION}"
            raise ForeignOutputError(name, reason)
        return state
