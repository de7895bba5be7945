"""The interface of a dialect, which is all that the HTTP routes and batch files know of one."""

import abc
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import ClassVar, TypeAlias

from warmfleet.api.results import Chunk, RequestOutput
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import WarmfleetError
from warmfleet.dialects.call import Call
from warmfleet.dialects.errors import describe
from warmfleet.dialects.json_body import Json
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import Priority

# Returns the bytes of the token with an id.
TokenBytes: TypeAlias = Callable[[int], bytes]


@dataclass(frozen=True, slots=True)
class Origin:
    """What is known of a call besides its body."""

    request_id: str
    tenant: str = ""
    priority: Priority = Priority.ONLINE
    earlier: Sequence[bytes] | None = None  # the record that it continues, if the store has it


class Translation(abc.ABC):
    """Reads one body and writes its reply, with no I/O.

    The constructor reads the body into `call`. Its user runs `call.requests`, calls `begin`, and
    then has `whole` write the reply. If the translation has a `key`, its `record` is stored before
    the client hears of the end.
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
        """Returns the key of the stored record that `body` continues, if it continues one."""
        return None

    @staticmethod
    def describe(error: WarmfleetError) -> tuple[int, Json]:
        """Returns the status code and the body that report `error` in this dialect."""
        return describe(error)

    @staticmethod
    def reshape(status: int, error: Json) -> Json:
        """Rewrites an error body from OpenAI's shape into this dialect's."""
        return error

    def naming_fields(self) -> AbstractContextManager[None]:
        """Makes the frontend's and the workers' refusals name a field as the body did."""
        return self.call.naming_fields()

    def add_notes(self, notes: Iterable[str]) -> None:
        """Has the reply mention what was left out of the request, or was not applied."""
        self.call.add_notes(notes)

    def note_prepared(self, prepared: Prepared) -> None:
        """Tells the reply, before `begin`, what became of a request. A batch does not call this."""
        self.add_notes(prepared.notes)

    @abc.abstractmethod
    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        """Starts the reply, given the name of the model that answers and each prompt's tokens."""

    @abc.abstractmethod
    def whole(self, results: Sequence[RequestOutput]) -> Json:
        """Returns the body of a reply that is not streamed."""

    def record(self) -> list[bytes]:
        """Returns the parts to store under `key`, once the answer is complete."""
        return []

    def note_unkept(self) -> None:
        """Notes that the store did not take the record, also in what `whole` has returned."""
        self.key = None


class StreamableTranslation(Translation):
    """Can also write its reply as a stream, if its `call` asks for one. After `begin`, that is:

        opening(report), events(number, chunk) for each chunk, and ending() or failure(error)

    Wherever a method takes `is_large`, it is passed on to `json_body.encode`.
    """

    def opening(self, report: CacheReport, is_large: bool) -> bytes:
        """Returns what a stream says before its first chunk."""
        return b""

    @abc.abstractmethod
    def is_quick(self, number: int, chunk: Chunk) -> bool:
        """Tells whether `events` takes about a millisecond, so that the event loop may run it."""

    @abc.abstractmethod
    def events(self, number: int, chunk: Chunk, is_large: bool) -> bytes:
        """Returns what a stream says for a chunk of the answer to prompt `number`."""

    @abc.abstractmethod
    def ending(self, is_large: bool) -> bytes:
        """Returns what a stream says after its last chunk."""

    @abc.abstractmethod
    def failure(self, error: WarmfleetError) -> bytes:
        """Returns what a stream ends with when an error cuts it short."""


def own_fields(report: CacheReport, advice: CacheAdvice | None, weights_version: str) -> Json:
    """Returns the fields that warmfleet adds to an answer of any dialect."""
    return {
        "cache_report": report.as_dict(),
        "cache_advice": None if advice is None else asdict(advice),
        "weights_version": weights_version,
    }
