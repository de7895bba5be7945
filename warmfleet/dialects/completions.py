"""The dialects of OpenAI's completions and chat completions."""

from collections.abc import Sequence

from warmfleet.api.results import Chunk, RequestOutput
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import WarmfleetError
from warmfleet.dialects.call import CHAT, COMPLETIONS
from warmfleet.dialects.chat_body import read_chat_body, read_completion_body
from warmfleet.dialects.chat_reply import Reply
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.translation import Origin, StreamableTranslation, TokenBytes

_DONE = b"data: [DONE]\n\n"


class CompletionTranslation(StreamableTranslation):
    """Reads a body of `/v1/completions`, and writes its choices."""

    path = COMPLETIONS

    def __init__(self, body: Json, origin: Origin) -> None:
        self.call = read_completion_body(body, origin)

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
        plain = self._reply.plain_event(number, chunk)
        if plain is not None:
            return b"data: %b\n\n" % plain
        events = self._reply.events(number, chunk)
        return b"".join([b"data: %b\n\n" % encode(event, is_large) for event in events])

    def ending(self, is_large: bool) -> bytes:
        return _DONE

    def failure(self, error: WarmfleetError) -> bytes:
        _, body = self.describe(error)
        return b"data: %b\n\n%b" % (encode(body), _DONE)


class ChatTranslation(CompletionTranslation):
    """Reads a body of `/v1/chat/completions`. Its reply is framed as a completion's is."""

    path = CHAT

    def __init__(self, body: Json, origin: Origin) -> None:
        self.call = read_chat_body(body, origin)
