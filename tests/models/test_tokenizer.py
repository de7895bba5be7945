"""Every form of tokenizer, against transformers, in the gateway and in a worker's grammars."""

import io
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from llguidance import LLMatcher
from packaging.version import Version
from transformers import AutoTokenizer

from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import ModelError
from warmfleet.models.tokenizer import load_tokenizer
from warmfleet.wire.generation import Choice, Sampling, Submission
from warmfleet.workers.engine.grammar import Grammars

TEXT = "the warm fleet: 🦩"
ADDED = "<|aside|>"


def edit_settings(folder, **keys):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def write_form(folder, form):
    """A small vocabulary as `form` stores it, and settings that add one token to it."""
    if form == "tokenizer.model":
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT[:-2]]),
            model_writer=model,
            model_type="bpe",
            vocab_size=280,
            byte_fallback=True,
            minloglevel=2,
        )
        (folder / form).write_bytes(model.getvalue())
        kind, size = "LlamaTokenizer", 280
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator([TEXT] * 2, special_tokens=["<|endoftext|>"])
        if form == "tokenizer.json":
            trained.save(str(folder / form))
        else:
            trained.save_model(str(folder))
        kind, size = "GPT2Tokenizer", trained.get_vocab_size()
    added = {size: {"content": ADDED, "special": False, "normalized": False}}
    settings = {"tokenizer_class": kind, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return size


FORMS = ["tokenizer.json", "vocab.json", "tokenizer.model"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tokens_of_transformers(tmp_path, form):
    added_id = write_form(tmp_path, form)
    ours, theirs = (
        Tokenizer(load_tokenizer(tmp_path).backend),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    token_ids = ours.encode(TEXT + ADDED, True).tolist()
    assert token_ids == theirs.encode(TEXT + ADDED)
    assert token_ids[-1] == added_id
    assert b"".join(map(ours.token_bytes, token_ids)).decode().endswith(TEXT + ADDED)


@pytest.mark.parametrize("form", FORMS)
def test_a_worker_s_grammar_takes_the_gateway_s_tokens(tmp_path, form):
    vocab_size = write_form(tmp_path, form)  # The model lacks the added token, as some do.
    tokenizer = Tokenizer(load_tokenizer(tmp_path).backend)
    *token_ids, last = tokenizer.encode(" warm 🦩", False).tolist()
    sampling = Sampling(9, 0, grammar=LLMatcher.grammar_from_regex(" +warm 🦩"))
    choices = (Choice(0, tuple(token_ids)),)
    submission = Submission(1, "id", tokenizer.encode("the", False), b"", [], sampling, choices)
    [state] = Grammars(tmp_path, vocab_size, [0]).compile(submission).values()
    assert state.advance(last)


def test_a_tokenizer_json_keeps_its_own_rules_whatever_class_is_named(real_model):
    text = "x =  1\n\n2024"
    published = tokenizers.Tokenizer.from_file(f"{real_model}/tokenizer.json")
    assert load_tokenizer(Path(real_model)).backend.encode(text).ids == published.encode(text).ids


def test_a_prompt_is_neither_cut_nor_padded(tmp_path):
    write_form(tmp_path, "tokenizer.json")
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    expected = saved.encode(TEXT).ids
    saved.enable_truncation(2)
    saved.enable_padding(length=99)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).backend.encode(TEXT).ids == expected


@pytest.mark.parametrize("form", FORMS)
def test_no_code_of_the_model_s_is_run(tmp_path, form):
    added_id = write_form(tmp_path, form)
    (tmp_path / "own.py").write_text("raise SystemExit('It ran.')")
    edit_settings(tmp_path, auto_map={"AutoTokenizer": ["own.Own", None]}, trust_remote_code=True)
    assert load_tokenizer(tmp_path).backend.token_to_id(ADDED) == added_id


@pytest.mark.parametrize(
    ("form", "name", "text", "sentence"),
    [
        ("tokenizer.json", "tokenizer.json", None, "has no tokenizer"),
        ("vocab.json", "merges.txt", None, "has no tokenizer"),
        (
            "vocab.json",
            "tokenizer_config.json",
            '{"tokenizer_class": "LlamaTokenizer"}',
            "no vocab",
        ),
        ("tokenizer.json", "tokenizer.json", "version 1", "Cannot read the tokenizer in"),
        ("tokenizer.model", "tokenizer.model", "version 1", "Cannot read the tokenizer in"),
        ("tokenizer.json", "tokenizer_config.json", "{", r"tokenizer_config\.json of .* be read"),
    ],
)
def test_a_missing_or_damaged_file_gets_one_sentence(tmp_path, form, name, text, sentence):
    write_form(tmp_path, form)
    (tmp_path / name).write_text(text) if text else (tmp_path / name).unlink()
    with pytest.raises(ModelError, match=sentence) as caught:
        load_tokenizer(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="its tokenizers import torch"
)
def test_a_gateway_prepares_a_chat_without_torch(tiny_model):
    script = """if True:
        import sys, warmfleet.gateway.server
        from warmfleet.models import open_checkpoint
        from warmfleet.frontend.prepare import Preparer
        from warmfleet.api.request import Chat, Request
        Preparer(open_checkpoint(sys.argv[1])).prepare(Request(Chat([{"role": "user"}])))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script, tiny_model], check=True)
