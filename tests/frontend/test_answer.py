from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import ModelError
from warmfleet.frontend.answer import Detokenizer, StopScanner
from warmfleet.models.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return Tokenizer(load_tokenizer(Path(real_model)).backend)


def pieces(tokenizer, token_ids, skip_special_tokens=False):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return [detokenizer.add(int(token_id)) for token_id in token_ids]


@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=20), st.booleans())
def test_any_tokens_give_the_text_that_the_library_decodes(tokenizer, token_ids, skip):
    token_ids = [*token_ids, 30]  # A full stop, so that no character is left unfinished.
    assert "".join(pieces(tokenizer, token_ids, skip)) == tokenizer.decode(token_ids, skip)


def test_a_character_comes_whole_with_its_last_byte_and_never_in_part(tokenizer):
    token_ids = tokenizer.encode("🦩", False)
    assert len(token_ids) > 1
    assert pieces(tokenizer, token_ids) == [""] * (len(token_ids) - 1) + ["🦩"]


def test_an_id_that_only_pads_the_vocabulary_spells_nothing(tokenizer):
    assert pieces(tokenizer, [60000]) == [""]


def with_decoder(decoder):
    vocabulary = ["▁", "h", "i", "▁h", "▁hi", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {piece: i for i, piece in enumerate(vocabulary)}
    inner = tokenizers.Tokenizer(models.BPE(ids, [("▁", "h"), ("▁h", "i")], byte_fallback=True))
    inner.normalizer = normalizers.Replace(" ", "▁")
    inner.decoder = decoder
    return inner


def test_sentencepiece_tokens_keep_their_spaces_and_join_their_bytes():
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = Tokenizer(with_decoder(decoder))
    assert pieces(tokenizer, tokenizer.encode(" hi é", False)) == [" hi", " ", "", "é"]


def test_a_decoder_that_is_not_implemented_is_named():
    with pytest.raises(ModelError, match="WordPiece"):
        Tokenizer(with_decoder(decoders.WordPiece()))


@given(
    st.lists(st.text("abc", max_size=3), max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    st.integers(0, 4),
    st.booleans(),
)
def test_the_scanner_sends_all_that_it_can_and_cuts_where_a_plain_search_does(
    texts, stops, min_tokens, include
):
    scanner, seen, sent = StopScanner(stops, include), "", ""
    for count, text in enumerate(texts, start=1):
        before, seen = len(seen), seen + text
        sent += scanner.add(text, count > min_tokens)
        found = [
            (start + len(stop), start, stop)
            for stop in stops
            for start in range(len(seen))
            if seen.startswith(stop, start) and start + len(stop) > before and count > min_tokens
        ]
        if found:
            _, start, stop = min(found)
            assert (sent, scanner.match) == (seen[:start] + stop * include, stop)
            return
        open_ends = [s[:n] for s in stops for n in range(len(s)) if seen.endswith(s[:n])]
        assert (scanner.match, scanner.held) == (None, max(open_ends, key=len))
        assert sent + scanner.held == seen


def test_of_two_stop_strings_in_one_token_the_first_to_end_cuts():
    scanner = StopScanner(["mountain", "oun"], include_stop=False)
    assert (scanner.add(" mountain"), scanner.match) == (" m", "oun")
