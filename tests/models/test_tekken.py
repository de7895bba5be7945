"""The split pattern of Mistral's Tekken tokenizer, which some published files have wrong."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from warmfleet.models.tokenizer import load_auto_tokenizer, load_tokenizer

TEXT = "'The' in 2024"
# Like the pattern of the published files, it takes an apostrophe's ending and groups digits.
WRONG_PATTERN = r"(?i:'t)|[^\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+|."


def write_tokenizer(folder, model_type, size=100_001, last="unused", **settings):
    """Returns the ids that the file gives by its own rules."""
    merges = [("T", "h"), ("'", "T"), ("2", "0")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokens += [*(f"unused{index}" for index in range(len(tokens), size - 1)), last]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(WRONG_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer.encode(TEXT).ids


def test_mistrals_pattern_is_mended_as_transformers_mends_it(tmp_path):
    as_published = write_tokenizer(tmp_path, "mistral3")
    mended = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True).encode(TEXT)
    encoded = load_tokenizer(tmp_path).backend.encode(TEXT)
    assert encoded.ids == mended != as_published
    assert encoded.tokens[:3] + encoded.tokens[-4:] == ["'", "Th", "e", *"2024"]
    assert load_auto_tokenizer(tmp_path).encode(TEXT) == mended


@pytest.mark.parametrize(
    "keywords",
    [
        {"model_type": "llama"},
        {"model_type": "mistral", "size": 32_000},
        {"model_type": "mistral", "size": 128_001, "last": "<|begin_of_text|>"},
        {"model_type": "mistral", "fix_mistral_regex": False},
    ],
)
def test_any_other_tokenizer_keeps_its_pattern(tmp_path, keywords):
    as_published = write_tokenizer(tmp_path, **keywords)
    assert load_tokenizer(tmp_path).backend.encode(TEXT).ids == as_published
