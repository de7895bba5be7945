"""Reads Kimi's tokenizer, a file of tiktoken's ranks, into one of the `tokenizers` library.

The file has only the vocabulary. The rest is in Python code beside it, which we do not run, so this
serves only the models whose code is known to split text by `_KIMI_PATTERN`.
"""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from warmfleet.core.errors import ModelError
from warmfleet.models.files import read_json

_KIMI_TYPES = ("kimi_k2", "kimi_k25")
_NUM_RESERVED = 256  # ids for special tokens, after the file's last rank

# A piece is a run of Chinese characters, a word that is cut where its case rises, up to three
# digits, a run of punctuation, or whitespace.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def read_tiktoken(path: Path) -> Tokenizer:
    """Returns the tokenizer of the model whose ranks are at `path`, or raises `ModelError`."""
    folder = path.parent
    model_type = (read_json(str(folder), folder / "config.json") or {}).get("model_type")
    if model_type not in _KIMI_TYPES:
        raise ModelError(
            f"The model in {folder} has only a {path.name}, which does not say how to split text. "
            f"That is known for {' and '.join(_KIMI_TYPES)}; any other needs a tokenizer.json."
        )
    ranks = _read_ranks(path)
    tokenizer = Tokenizer(models.BPE(ranks, list(_merges(ranks)), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_KIMI_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()

    # Added tokens are numbered as they come, so the gaps between the named ones are filled.
    settings = read_json(str(folder), folder / "tokenizer_config.json") or {}
    ids = range(len(ranks), len(ranks) + _NUM_RESERVED)
    try:
        named = settings.get("added_tokens_decoder", {})
        tokenizer.add_tokens([_added_token(each, named.get(str(each), {})) for each in ids])
    except (AttributeError, TypeError):
        raise ModelError(f"The added tokens of the model in {folder} cannot be read.") from None
    return tokenizer


def _added_token(token_id: int, listed: Mapping[str, Any]) -> AddedToken:
    text = listed.get("content", f"<|reserved_token_{token_id}|>")
    return AddedToken(text, special=listed.get("special", True), normalized=False)


def _read_ranks(path: Path) -> dict[str, int]:
    """Returns each token's rank, which is its id. Tokens are spelled as `ByteLevel` does."""
    spelling = _byte_spelling()
    ranks = {}
    try:
        for line in filter(None, path.read_bytes().splitlines()):
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(spelling)] = int(rank)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read the tokenizer in {path}: {error}.") from None
    has_every_byte = ranks.keys() >= set(spelling.values())
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise ModelError(f"Cannot read the tokenizer in {path}: some tokens are missing.")
    return ranks


def _byte_spelling() -> dict[int, str]:
    """Returns `ByteLevel`'s character for each byte: its own if printable, else the next spare."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (char for char in alphabet if ord(char) > 0xFF)
    return {byte: chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)}


def _merges(ranks: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yields every pair that forms a token, in the order of those tokens' ranks.

    tiktoken merges the two neighbours whose join has the lowest rank, which comes to the same.
    """
    for token in sorted(ranks, key=ranks.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                yield token[:cut], token[cut:]
