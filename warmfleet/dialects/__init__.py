"""The API dialects. Each translates its body to the one request model, and the deltas back."""

from warmfleet.dialects.completions import ChatTranslation, CompletionTranslation
from warmfleet.dialects.messages import MessagesTranslation
from warmfleet.dialects.responses import ResponsesTranslation
from warmfleet.dialects.translation import Translation

__all__ = [
    "DIALECTS",
    "ChatTranslation",
    "CompletionTranslation",
    "MessagesTranslation",
    "ResponsesTranslation",
]

DIALECTS: dict[str, type[Translation]] = {
    kind.path: kind
    for kind in (ChatTranslation, CompletionTranslation, ResponsesTranslation, MessagesTranslation)
}
