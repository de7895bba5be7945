"""Kimi's tokenizer, against tiktoken's rule written out plainly."""

import base64
import itertools
import json
import random

import pytest

from warmfleet.core.errors import ModelError
from warmfleet.models.tokenizer import load_tokenizer

_MERGED = ["bc", "ab", "aa", "abc", "cab", "aab", "bca", "abca", "aaaa", "cccc", "aB", "12", "34"]
TOKENS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in _MERGED]
RANKS = {token: rank for rank, token in enumerate(TOKENS)}
ADDED = {
    str(len(TOKENS)): {"content": "[BOS]", "special": True},
    str(len(TOKENS) + 9): {"content": "<think>", "special": False},
}


def write_kimi(folder, model_type="kimi_k2", lines=None):
    lines = lines or [f"{base64.b64encode(token).decode()} {rank}" for token, rank in RANKS.items()]
    (folder / "tiktoken.model").write_text("\n".join(lines))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"added_tokens_decoder": ADDED, "bos_token": "[BOS]"}
    settings["tokenizer_class"] = "TikTokenTokenizer"
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def merged(piece):
    """Joins the neighbours whose join has the lowest rank, until none has one."""
    whole = piece.encode()
    parts = [whole] if whole in RANKS else [bytes([byte]) for byte in whole]
    while True:
        joins = enumerate(a + b for a, b in itertools.pairwise(parts))
        ranked = [(RANKS[join], at) for at, join in joins if join in RANKS]
        if not ranked:
            return [RANKS[part] for part in parts]
        rank, at = min(ranked)
        parts[at : at + 2] = [TOKENS[rank]]


def test_text_is_split_and_merged_as_tiktoken_does(tmp_path):
    tokenizer = load_tokenizer(write_kimi(tmp_path)).backend
    rng = random.Random(0)
    cases = [["".join(rng.choices("abc", k=rng.randrange(1, 9)))] for _ in range(300)]
    cases.append(["a", "Bc", "中文", "123", "4", " é's", " ", " 😀\n"])
    for pieces in cases:
        ids = tokenizer.encode("".join(pieces)).ids
        assert ids == [rank for piece in pieces for rank in merged(piece)], pieces
        assert tokenizer.decode(ids) == "".join(pieces)


def test_added_tokens_have_the_ids_that_the_settings_give_them(tmp_path):
    loaded = load_tokenizer(write_kimi(tmp_path))
    ids = loaded.backend.encode("[BOS]<think>").ids
    assert ids == list(map(int, ADDED))
    assert (loaded.backend.decode(ids), loaded.special_tokens["bos_token"]) == ("<think>", "[BOS]")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "does not say how to split text"),
        ({"lines": ["YQ== 0"]}, "some tokens are missing"),
        ({"lines": ["no ranks here"]}, "Cannot read the tokenizer"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        load_tokenizer(write_kimi(tmp_path, **changes))
