"""Turns text into tokens, and each token back into its exact bytes."""

import functools
import json
import os
import re
from collections.abc import Iterable

import numpy as np
import tokenizers

from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import ModelError

# Each call encodes one text on our own threads. The library's pool would only fight the model's,
# and warn at every fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}
_FRAMED_TEXT = "A text, of which any vocabulary knows a part: 0 1 2."


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level BPE vocabulary stands for.

    Printable bytes are written as themselves, and the others from U+0100 up.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Tokenizer:
    """Wraps a Hugging Face tokenizer, and knows each token's bytes. Threads may share it."""

    def __init__(self, inner: tokenizers.Tokenizer, generates: bool = True) -> None:
        """Without `generates`, any decoder will do, since no answer is ever spelled out."""
        self._inner = inner
        added = self._inner.get_added_tokens_decoder()
        self.added_tokens: dict[int, tokenizers.AddedToken] = added
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.special_by_text = {added[i].content: i for i in self.special_ids}
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}
        self._byte_level = generates and self._is_byte_level()
        self.normalizes = self._has_normalizer()
        # Tokens seen so far whose bytes are whole characters. Streams read it for every token.
        self.whole: dict[int, str] = {}

    def _is_byte_level(self) -> bool:
        """Tells byte-level BPE from SentencePiece, and raises `ModelError` for any other kind."""
        decoder = self._inner.decoder
        state = json.loads(decoder.__getstate__()) if decoder is not None else {"type": "none"}
        steps = {step["type"] for step in state.get("decoders", [state])}
        if steps != {"ByteLevel"} and not steps <= _SENTENCEPIECE_STEPS:
            raise ModelError(f"The tokenizer's decoder {sorted(steps)} is not implemented.")
        return "ByteLevel" in steps

    def _has_normalizer(self) -> bool:
        normalizer = self._inner.normalizer
        # DeepSeek's is a sequence of no steps.
        return (
            normalizer is not None
            and json.loads(normalizer.__getstate__()).get("normalizers") != []
        )

    def encode(self, text: str, add_special_tokens: bool) -> Tokens:
        """Returns a text's token ids."""
        # Unlike `encode`, this releases the GIL and skips the offsets.
        [encoding] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return np.array(encoding.ids, dtype=np.int32)

    def encode_each(self, texts: list[str]) -> list[Tokens]:
        """Returns the token ids of each text, with no special tokens added."""
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def with_special_tokens(self, tokens: Tokens) -> Tokens:
        """Puts around a text's tokens what `add_special_tokens` would have, such as a BOS."""
        before, after = self._frame
        return np.concatenate([before, tokens, after]) if len(before) or len(after) else tokens

    @functools.cached_property
    def _frame(self) -> tuple[Tokens, Tokens]:
        """The special tokens that are added before a text, and those after it."""
        encoding = self._inner.encode(_FRAMED_TEXT)
        token_ids = np.array(encoding.ids, dtype=np.int32)
        start = encoding.special_tokens_mask.index(0)
        end = start + encoding.special_tokens_mask.count(0)
        return token_ids[:start], token_ids[end:]

    def without_added_tokens(self) -> tokenizers.Tokenizer:
        """Makes a tokenizer with the same rules, which shares this one's vocabulary in memory."""
        bare = tokenizers.Tokenizer(self._inner.model)
        bare.normalizer = self._inner.normalizer
        bare.pre_tokenizer = self._inner.pre_tokenizer
        return bare

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of a whole prompt."""
        ids = [int(token_id) for token_id in token_ids]
        return str(self._inner.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def token_id(self, piece: str) -> int | None:
        """Returns the id of the token that the vocabulary writes as `piece`, if there is one."""
        found: int | None = self._inner.token_to_id(piece)
        return found

    def piece(self, token_id: int) -> str:
        """Returns a token as the vocabulary writes it."""
        return str(self._inner.id_to_token(token_id) or "")

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what a token adds to a text: nothing, if its id only pads the vocabulary."""
        found = self._bytes.get(token_id)
        if found is None:
            found = self._spell(self.piece(token_id))
            self._bytes[token_id] = found
        return found

    def token_text(self, token_id: int) -> str:
        """Returns the text of one token alone, with U+FFFD for a part of a character."""
        text = self.whole.get(token_id)
        if text is None:
            text = self.token_bytes(token_id).decode(errors="replace")
            if "\ufffd" not in text:
                self.whole[token_id] = text
        return text

    def _spell(self, piece: str) -> bytes:
        """Returns the bytes that a piece of the vocabulary stands for."""
        if self._byte_level:
            known = all(char in _ALPHABET for char in piece)
            return bytes(_ALPHABET[char] for char in piece) if known else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()
