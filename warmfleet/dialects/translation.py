"""All that the HTTP path and batch files know of a dialect."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from warmfleet.api.results import Chunk, RequestOutput
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import WarmfleetError
from warmfleet.dialects.chat_body import Call
from warmfleet.dialects.chat_reply import TokenBytes
from warmfleet.dialects.errors import describe
from warmfleet.dialects.json_body import Json
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Priority


@dataclass(frozen=True, slots=True)
class Origin:
    """What is known of a call besides its body."""

    request_id: str
    tenant: str = ""
    priority: Priority = Priority.ONLINE
    earlier: Sequence[bytes] | None = None  # the record that it continues, if the store has it


class Translation(abc.ABC):
    """One call. Making it reads the body, and after `begin` it writes the reply, with no I/O.

    The reply is `whole`, or a stream: `opening`, the `events` of each chunk, and `ending` or
    `failure`. If it has a `key`, its `record` is stored before the client hears of its end.
    """

    path: ClassVar[str]
    key_header: ClassVar[str | None] = None  # where an API key may be, besides `authorization`
    id_headers: ClassVar[tuple[bytes, ...]] = (b"x-request-id",)
    body_copies: ClassVar[int] = 0  # how often a reply may repeat what the body holds

    call: Call
    key: str | None = None

    @abc.abstractmethod
    def __init__(self, body: Json, origin: Origin) -> None: ...

    @staticmethod
    def continued_key(body: Json) -> str | None:
        """Of the stored record that `body` continues."""
        return None

    @staticmethod
    def describe(error: WarmfleetError) -> tuple[int, Json]:
        """The status code and the body."""
        return describe(error)

    @staticmethod
    def reshape(status: int, error: Json) -> Json:
        """From an error body in OpenAI's shape."""
        return error

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Makes the shared model's refusals name a field as the body did."""
        with self.call.naming_fields():
            yield

    def add_notes(self, notes: Iterable[str]) -> None:
        """Has the reply mention what was left out of the request, or was not applied."""
        self.call.add_notes(notes)

    def note_prepared(self, prepared: Prepared) -> None:
        """Tells the reply, before `begin`, what became of a request. A batch does not call this."""
        self.add_notes(prepared.notes)

    @abc.abstractmethod
    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None: ...

    @abc.abstractmethod
    def whole(self, results: Sequence[RequestOutput]) -> Json: ...

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        return b""

    @abc.abstractmethod
    def is_quick(self, number: int, chunk: Chunk) -> bool:
        """Whether `events` takes about a millisecond."""

    @abc.abstractmethod
    def events(self, number: int, chunk: Chunk, is_large: bool) -> bytes:
        """For a chunk of prompt `number`."""

    @abc.abstractmethod
    def ending(self, is_large: bool) -> bytes: ...

    @abc.abstractmethod
    def failure(self, error: WarmfleetError) -> bytes: ...

    def record(self) -> list[bytes]:
        return []

    def note_unkept(self) -> None:
        """The store did not take the record. This also reaches what `whole` has returned."""
        self.key = None
