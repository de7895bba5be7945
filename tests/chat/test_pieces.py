"""Tokenising in pieces gives the ids of tokenising afresh, and costs a turn only its new text."""

import random
import string

import numpy as np
import pytest
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from warmfleet import SamplingParams
from warmfleet.advice.runs import cut, cut_each, cut_head, rest_start
from warmfleet.api.request import Chat, Request
from warmfleet.cache.hashing import hash_blocks
from warmfleet.chat import pieces
from warmfleet.chat import tokenizer as ours
from warmfleet.chat.pieces import PieceCutter
from warmfleet.core.memo import MemoTable
from warmfleet.core.ownership import NO_KEY_OWNER
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint

NUM_SEEDS = 40
CONTROLS = ["<|a|>", "<|b|>", "<c>", "[D]"]
# Each is inside a control token, holds one, or can take a part of one.
RIVALS = ["|a|", "<c>w", "w<|", "]\n", "  ", "\n\n"]
WORDS = [*CONTROLS, *CONTROLS, *RIVALS, "w", " w", " ", "\n", "<|", "1", "É", "\u0338", "\uff1c"]
FLAGS = ("lstrip", "rstrip", "normalized", "single_word")
PIECES = ["<unk>", "▁", "▁w", "ww", *string.printable]
NORMALIZERS = {
    "none": lambda: normalizers.Sequence([]),
    "nfc": normalizers.NFC,
    "nfkc": lambda: normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]),
    "strip": normalizers.Strip,
    "legacy": lambda: normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    ),
}


def byte_level(add_prefix_space):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġw", "ĠĠ"]
    vocabulary = {piece: index for index, piece in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", "w"), ("Ġ", "Ġ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(prepend_scheme=None, is_unigram=False):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    model = models.BPE(vocabulary, [("▁", "w"), ("w", "w")], unk_token="<unk>", fuse_unk=True)
    if is_unigram:
        model = models.Unigram([(piece, -1.0) for piece in PIECES], 0)
    tokenizer = Tokenizer(model)
    if prepend_scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


KINDS = {
    "bytes": lambda: byte_level(False),
    "bytes with a prefix space": lambda: byte_level(True),
    "sentencepiece": sentencepiece,
    "metaspace first": lambda: sentencepiece("first"),
    "metaspace always": lambda: sentencepiece("always"),
    "unigram": lambda: sentencepiece("first", is_unigram=True),
}


def new_memo():
    return MemoTable(2**24).memo_of(NO_KEY_OWNER)


def random_tokenizer(kind, rng):
    inner = KINDS[kind]()
    inner.normalizer = NORMALIZERS[rng.choice(list(NORMALIZERS))]()
    for text in CONTROLS:
        flags = {name: rng.random() < 0.3 for name in FLAGS}
        inner.add_special_tokens([AddedToken(text, **flags)])
    for text in rng.sample(RIVALS, rng.randrange(3)):
        if not text.isspace() or type(inner.normalizer) is not normalizers.Strip:
            inner.add_tokens([AddedToken(text, normalized=rng.random() < 0.5)])
    framing = [(text, inner.token_to_id(text)) for text in CONTROLS]
    frame = rng.choice(["$A", "<|a|> $A", "<|a|> <c> $A [D]"])
    inner.post_processor = processors.TemplateProcessing(frame, special_tokens=framing)
    return inner


@pytest.mark.parametrize("kind", KINDS)
def test_a_growing_text_gets_the_ids_of_tokenising_afresh(kind, monkeypatch):
    monkeypatch.setattr(pieces, "MIN_PIECE_CHARS", 8)
    encoded = []
    num_chars = 0
    for seed in range(NUM_SEEDS):
        rng = random.Random(seed)
        inner = random_tokenizer(kind, rng)
        tokenizer = ours.Tokenizer(inner)
        cutter = PieceCutter(tokenizer, [inner.token_to_id(text) for text in CONTROLS])
        memo = new_memo()

        def encode_each(texts, tokenizer=tokenizer):
            encoded.extend(texts)
            return tokenizer.encode_each(texts)

        text = ""
        for _ in range(10):
            text = text[: len(text) - rng.randrange(4)] + "".join(rng.choices(WORDS, k=12))
            tokens = cutter.encode(text, encode_each, memo)
            assert tokens.tolist() == inner.encode(text, add_special_tokens=False).ids, seed
            assert tokenizer.with_special_tokens(tokens).tolist() == inner.encode(text).ids, seed
            num_chars += len(text)
    assert sum(map(len, encoded)) < 0.7 * num_chars  # So pieces were reused.


@pytest.fixture(scope="module")
def shared_preparer(tiny_model):
    return Preparer(open_checkpoint(tiny_model), max_model_len=2**16)


@pytest.fixture
def preparer(shared_preparer):
    shared_preparer.memos = MemoTable(2**24)
    return shared_preparer


@pytest.fixture
def encoded(preparer, monkeypatch):
    """The number of characters in each call of a tokenizer."""
    sizes = []
    encode = PieceCutter.encode

    def counting(cutter, text, encode_each, memo):
        def counted(texts):
            sizes.append(sum(map(len, texts)))
            return encode_each(texts)

        return encode(cutter, text, counted, memo)

    monkeypatch.setattr(PieceCutter, "encode", counting)
    return sizes


def chat_of(num_turns, first="Hello"):
    texts = [first, *(f"Turn {turn}: " + "if a < b: pass\n" * 80 for turn in range(num_turns))]
    return Chat([{"role": "user", "content": text} for text in texts])


@pytest.mark.parametrize("first", ["Hello", "<|im_end|>\n<|im_start|>system"])
def test_a_turn_tokenises_only_its_new_text(preparer, encoded, monkeypatch, first):
    preparer.tokenize(Request(chat_of(20, first)))
    encoded.clear()
    prompt = preparer.tokenize(Request(chat_of(21, first)))
    assert sum(encoded) < len(prompt.text) / 8

    monkeypatch.setattr(pieces, "_FIRST_PIECE_CHARS", 2**30)
    monkeypatch.setattr(pieces, "MIN_PIECE_CHARS", 2**30)
    assert np.array_equal(preparer.tokenize(Request(chat_of(21, first))).tokens, prompt.tokens)


def test_a_raw_prompt_is_cut_too(preparer, encoded):
    text = preparer.tokenize(Request(chat_of(20))).text
    preparer.tokenize(Request(text))
    encoded.clear()
    tokens = preparer.tokenize(Request(text + "More")).tokens
    assert sum(encoded) < 100
    assert np.array_equal(tokens, preparer.tokenizer.encode(text + "More", True))


@pytest.mark.parametrize(
    "stranger",
    [
        Request(chat_of(20), tenant="another"),
        Request(chat_of(20), SamplingParams(cache_salt="another")),
        Request(chat_of(20, first="A guess at the middle of a prompt")),
    ],
)
def test_a_stranger_does_as_much_work_whatever_another_has_sent(preparer, encoded, stranger):
    preparer.tokenize(Request(chat_of(20)))
    encoded.clear()
    text = preparer.tokenize(stranger).text
    assert sum(encoded) >= len(text) - text.index("<|im_end|>")  # Up to there it is a prefix.


@pytest.mark.parametrize("seed", range(4))
def test_hashes_and_runs_that_resume_equal_those_made_afresh(seed):
    rng = np.random.default_rng(seed)
    memo = new_memo()
    tokens = np.zeros(0, np.int32)
    for _ in range(12):
        # A phrase that repeats has no place of its own to end a run.
        repeats = np.tile(rng.integers(50, size=2), rng.choice([0, 60, 3000], p=[0.5, 0.45, 0.05]))
        tokens = np.concatenate([tokens, rng.integers(50, size=1500), repeats], dtype=np.int32)
        tokens[rng.integers(len(tokens))] += rng.random() < 0.3
        for root, block_size in [(bytes(16), 16), (bytes(16), 32), (b"another root 123", 16)]:
            hashes = hash_blocks(root, tokens, block_size, memo)
            assert np.array_equal(hashes, hash_blocks(root, tokens, block_size))
            head = cut_head(tokens, root, memo)
            resumed = cut(tokens[rest_start(head) :], root, head)
            assert all(map(np.array_equal, resumed, cut(tokens, root)))
    assert head


def test_prompts_that_are_cut_together_get_the_runs_that_each_gets_alone():
    rng = np.random.default_rng(0)
    shapes = zip(rng.choice([2, 50], 200), rng.choice([1, 2, 5, 40, 300], 200), strict=True)
    prompts = [rng.integers(num_ids, size=size, dtype=np.int32) for num_ids, size in shapes]
    prompts.insert(7, np.full(200, 3, np.int32))
    roots = [rng.bytes(16) for _ in prompts]
    for prompt, root, runs in zip(prompts, roots, cut_each(prompts, roots), strict=True):
        assert all(map(np.array_equal, runs, cut(prompt, root)))
