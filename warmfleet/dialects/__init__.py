"""The HTTP APIs that run a model. Each reads its body into requests, and writes their reply.

`translation` has the interface, and `body_reader` the fields that all of them share. Then:

    dialect                  its translation   reads with                writes with
    completions and chat     completions       chat_body                 chat_reply
    OpenAI's Responses       responses         responses_body, _input    blocks, responses_output
    Anthropic's Messages     messages          messages_body, _input     blocks
    embeddings and rerank    pooling
"""

from warmfleet.dialects.completions import ChatTranslation, CompletionTranslation
from warmfleet.dialects.messages import MessagesTranslation
from warmfleet.dialects.pooling import POOLING_DIALECTS
from warmfleet.dialects.responses import ResponsesTranslation
from warmfleet.dialects.translation import Translation

__all__ = [
    "DIALECTS",
    "ChatTranslation",
    "CompletionTranslation",
    "MessagesTranslation",
    "ResponsesTranslation",
]

# Each dialect by the path of its route.
DIALECTS: dict[str, type[Translation]] = {
    kind.path: kind
    for kind in (ChatTranslation, CompletionTranslation, ResponsesTranslation, MessagesTranslation)
} | POOLING_DIALECTS
