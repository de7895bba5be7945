"""Chat completions and completions, which `openai_api` reads and writes, as dialects."""

from collections.abc import Sequence
from typing import ClassVar

from warmfleet.api.results import Chunk, RequestOutput
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import WarmfleetError
from warmfleet.dialects.chat_body import CHAT, COMPLETIONS, Endpoint, parse_call
from warmfleet.dialects.chat_reply import Reply, TokenBytes
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.translation import Origin, Translation

_DONE = b"data: [DONE]\n\n"


class CompletionTranslation(Translation):
    path: ClassVar[Endpoint] = COMPLETIONS

    def __init__(self, body: Json, origin: Origin) -> None:
        self.call = parse_call(self.path, body, origin.request_id, origin.tenant, origin.priority)

    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._reply = Reply(self.call, model, prompts, token_bytes)

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        for result in results:
            self.add_notes(result.notes)
        return self._reply.whole(results)

    def is_quick(self, number: int, chunk: Chunk) -> bool:
        return self._reply.is_quick(number, chunk)

    def events(self, number: int, chunk: Chunk, is_large: bool) -> bytes:
        events = self._reply.events(number, chunk)
        return b"".join([b"data: %b\n\n" % encode(event, is_large) for event in events])

    def ending(self, is_large: bool) -> bytes:
        return _DONE

    def failure(self, error: WarmfleetError) -> bytes:
        return b"data: %b\n\n%b" % (encode(self.describe(error)[1]), _DONE)


class ChatTranslation(CompletionTranslation):
    path = CHAT
