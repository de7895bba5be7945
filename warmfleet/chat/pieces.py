"""Tokenises a long prompt piece by piece, so that a chat's next turn costs only its new text.

A tokenizer first cuts a text at its added tokens, and then works on each stretch by itself. So a
piece that reaches from one control token to another has the same ids in any text:

    <|im_start|>user ... <|im_end|>\\n<|im_start|>assistant ... <|im_end|>\\n<|im_start|>user ...
    |---- first piece -------------|
                         |--------------- second piece -------------------|

Neighbours overlap by that token, because it may swallow the spaces on either side of it, and
because some tokenizers treat the start of a text differently.

A piece's ids are kept under a digest of the whole prompt up to its end. So, as in the prefix cache,
a caller can learn from a fast answer only that a prefix was sent before, and only within its scope.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TypeAlias

import numpy as np

from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens
from warmfleet.core.memo import Memo

# Returns the ids of each text, with no special tokens added.
EncodeEach: TypeAlias = Callable[[list[str]], list[Tokens]]

# A piece ends at the first control token past so many characters. With longer pieces a turn would
# tokenise more old text again, and with shorter ones it would look up more.
MIN_PIECE_CHARS = 1024
_FIRST_PIECE_CHARS = 64  # Even a short system prompt is worth a piece, since many chats share it.
_BATCH_CHARS = 2**17  # of new pieces, in one call of the tokenizer
# hashlib releases the interpreter's lock for longer data, and a busy event loop would then keep
# this thread waiting once for every piece.
_HASHED_AT_ONCE = 2047


@dataclass(slots=True)
class _Piece:
    """Is a stretch of a prompt, with the control tokens at both of its ends."""

    text: str
    closer_id: int | None  # of the token that it shares with the next piece; None for the last
    digest: bytes = b""
    tokens: Tokens | None = None  # without that token, once they are known


class PieceCutter:
    """Tokenises prompts in pieces that are cut at some control tokens. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        spellings = [token.content for token in tokenizer.added_tokens.values()]
        self._ids = {
            tokenizer.added_tokens[token_id].content: token_id
            for token_id in control_ids
            if _always_cuts(tokenizer, token_id, spellings)
        }
        self._pattern = re.compile("|".join(map(re.escape, self._ids)) or "(?!)")
        # The models of one gateway share a table, in which their pieces must not be mixed up.
        self._name = secrets.token_bytes(16)

    def encode(self, text: str, encode_each: EncodeEach, memo: Memo) -> Tokens:
        """Returns what `encode_each` would give for the whole text, and reuses the known pieces.

        Give one cutter only one way to encode.
        """
        pieces = list(self._cut(text))
        if len(pieces) == 1:
            return encode_each([text])[0]
        self._look_up(pieces[:-1], memo)
        for batch in _batches([piece for piece in pieces if piece.tokens is None]):
            encoded = encode_each([piece.text for piece in batch])
            for piece, tokens in zip(batch, encoded, strict=True):
                if piece.closer_id is None:
                    piece.tokens = tokens
                    continue
                if tokens[-1] != piece.closer_id:
                    # Another added token began just before the spelling, and took a part of it.
                    return encode_each([text])[0]
                piece.tokens = tokens[:-1]
                memo.put("tokenizer_pieces", piece.digest, piece.tokens.tobytes())
        return np.concatenate([piece.tokens for piece in pieces if piece.tokens is not None])

    def _cut(self, text: str) -> Iterator[_Piece]:
        """Yields the pieces. Where one ends depends on no later text, so every turn cuts alike."""
        start = 0
        min_chars = min(_FIRST_PIECE_CHARS, MIN_PIECE_CHARS)
        while closer := self._pattern.search(text, start + min_chars):
            yield _Piece(text[start : closer.end()], self._ids[closer[0]])
            start = closer.start()
            min_chars = MIN_PIECE_CHARS
        yield _Piece(text[start:], closer_id=None)

    def _look_up(self, pieces: Sequence[_Piece], memo: Memo) -> None:
        """Gives each piece its digest, and its tokens if the memo has them."""
        prefix = sha256(self._name)
        for piece in pieces:
            data = piece.text.encode()
            for start in range(0, len(data), _HASHED_AT_ONCE):
                prefix.update(data[start : start + _HASHED_AT_ONCE])
            prefix.update(b"\xff")  # No UTF-8 has this byte, so it can only be a piece's end.
            piece.digest = prefix.digest()
            known = memo.get("tokenizer_pieces", piece.digest)
            if known is not None:
                piece.tokens = np.frombuffer(known, np.int32)


def _batches(pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
    """Groups pieces, so that a call of the tokenizer is worth its cost and its memory is small."""
    batch: list[_Piece] = []
    num_chars = 0
    for piece in pieces:
        if batch and num_chars + len(piece.text) > _BATCH_CHARS:
            yield batch
            batch = []
            num_chars = 0
        batch.append(piece)
        num_chars += len(piece.text)
    yield batch


def _always_cuts(tokenizer: Tokenizer, token_id: int, spellings: Sequence[str]) -> bool:
    """Tells whether the tokenizer cuts a text at this added token, whatever text comes after it."""
    token = tokenizer.added_tokens[token_id]
    text = token.content
    if token.single_word or any(text in other and text != other for other in spellings):
        return False
    if not token.normalized:
        return True
    # Such a token is looked for last, in normalised text. By then a normaliser may have joined its
    # end to an accent, or another added token may have taken its end.
    ends = tuple(text[start:] for start in range(1, len(text)))
    return not tokenizer.normalizes and not any(other.startswith(ends) for other in spellings)
