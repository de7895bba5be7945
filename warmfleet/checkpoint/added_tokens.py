"""Lists the tokens that a folder's tokenizer adds to its vocabulary, without loading it."""

from pathlib import Path

from warmfleet.checkpoint.files import TOKENIZER, read_json
from warmfleet.core.errors import ModelError

_SETTINGS, _ADDED = "tokenizer_config.json", "added_tokens.json"
ADDED_TOKEN_FILES = (TOKENIZER, _SETTINGS, _ADDED)


def read_added_tokens(name: str, folder: Path, *, with_padding: bool = True) -> dict[int, str]:
    """Returns their texts by id. Releases of transformers differ in which file lists them."""
    tokenizer, settings, added = (read_json(name, folder / f) or {} for f in ADDED_TOKEN_FILES)
    try:
        tokens = {int(token_id): str(text) for text, token_id in added.items()}
        for token in tokenizer.get("added_tokens") or ():
            tokens[int(token["id"])] = str(token["content"])
        for token_id, token in (settings.get("added_tokens_decoder") or {}).items():
            tokens[int(token_id)] = str(token["content"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"The tokenizer of {name} has no valid list of added tokens.") from None
    if with_padding:
        return tokens
    padding = settings.get("pad_token")
    if isinstance(padding, dict):
        padding = padding.get("content")
    return {token_id: text for token_id, text in tokens.items() if text != padding}
