"""Has transformers load a model's tokenizer and chat templates, for gateways and workers alike."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from warmfleet.core.errors import ModelError
from warmfleet.core.textfile import read_text
from warmfleet.models.chat_templates import SUPPLIED_TEMPLATES
from warmfleet.models.files import SETTINGS, TOKENIZER, read_json, vocabulary_files
from warmfleet.models.tiktoken import read_tiktoken

_TIKTOKEN = "tiktoken.model"
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_MIN_TEKKEN_TOKENS = 100_000  # Mistral's earlier vocabularies have about 32,000.
# Marks of Llama 3's and Qwen's vocabularies, which some models of Mistral's shape have.
_OTHER_VOCABULARIES = {"<|begin_of_text|>": 128000, "<|endoftext|>": 151643}


@dataclass(frozen=True, slots=True)
class LoadedTokenizer:
    """A model's fast tokenizer, with what its chat templates need."""

    backend: tokenizers.Tokenizer
    special_tokens: Mapping[str, str]  # `bos_token`, `eos_token` and their kin
    chat_templates: Mapping[str, str]  # by name, such as `default` and `tool_use`
    # A model that reads images may have one for those, beside its tokenizer's for text alone.
    processor_template: str | None = None


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    """Loads a folder's tokenizer. The first call takes a second, to import transformers."""
    loaded = _load_clean(folder)
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    # Template files make transformers forget the one in the settings, even if none is a default.
    of_processor, of_settings = (
        _by_name((read_json(str(folder), folder / name) or {}).get("chat_template"))
        for name in ("chat_template.json", "tokenizer_config.json")
    )
    templates = {**of_processor, **of_settings, **_by_name(loaded.chat_template)}
    if not templates:
        model_type = (read_json(str(folder), folder / "config.json") or {}).get("model_type")
        templates = _by_name(SUPPLIED_TEMPLATES.get(str(model_type)))
    return LoadedTokenizer(
        loaded.backend_tokenizer, loaded.special_tokens_map, templates, of_processor.get("default")
    )


def load_auto_tokenizer(folder: Path) -> Any:
    """Returns transformers' `AutoTokenizer` for a model, with Mistral's split pattern mended."""
    import transformers

    if vocabulary_files(folder) == [folder / _TIKTOKEN]:  # Only the model's own code reads that.
        return _load_clean(folder)
    return _with_own_split_pattern(transformers.AutoTokenizer, folder)


def _load_clean(folder: Path) -> Any:
    with tempfile.TemporaryDirectory(prefix="warmfleet-") as clean:
        _copy_clean(folder, Path(clean))
        return _from_pretrained(folder, Path(clean))


def _copy_clean(folder: Path, clean: Path) -> None:
    """Copies the tokenizer's files to `clean` in plain UTF-8, which is all transformers reads.

    The copy also leaves out the model's own code.
    """
    vocabulary = vocabulary_files(folder)
    if not vocabulary:
        raise ModelError(
            f"The model in {folder} has no tokenizer: it needs {TOKENIZER}, tokenizer.model, "
            "or vocab.json and merges.txt."
        )
    for path in vocabulary:
        if path.name == _TIKTOKEN:
            read_tiktoken(path).save(str(clean / TOKENIZER))
        else:
            (clean / path.name).symlink_to(path.absolute())
    patterns = (pattern for pattern in SETTINGS if pattern != "modules.json")  # That is a list.
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        is_json = path.suffix == ".json"
        text = json.dumps(read_json(str(folder), path)) if is_json else read_text(path)
        copy = clean / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(text, encoding="utf-8")


def _from_pretrained(folder: Path, clean: Path) -> Any:
    """Loads the tokenizer from its `clean` copy. Errors name the `folder` that the user gave."""
    import transformers

    # AutoTokenizer imports torch, and replaces a tokenizer.json's rules with those of a class,
    # which changes SmolLM2's tokens. The other forms have no rules but a class's.
    is_whole = (clean / TOKENIZER).exists()
    loader = transformers.TokenizersBackend if is_whole else transformers.AutoTokenizer
    try:
        loaded = _with_own_split_pattern(loader, clean)
        # A class that finds none of its own files makes do with its special tokens.
        if loaded.backend_tokenizer.get_vocab_size() <= len(loaded.added_tokens_decoder):
            raise ValueError(f"{type(loaded).__name__} finds no vocabulary in its files")
    except Exception as error:  # Neither library has an error type of its own.
        reason = str(error).strip().partition("\n")[0].replace(str(clean), str(folder)).rstrip(".")
        raise ModelError(f"Cannot read the tokenizer in {folder}: {reason}.") from None
    return loaded


def _with_own_split_pattern(loader: Any, folder: Path) -> Any:
    """Loads a tokenizer, and has transformers mend the split pattern of Mistral's Tekken.

    The tokenizer.json of Mistral Small 3.1 and its kin was converted with another tokenizer's
    pattern, so it cuts some text where the model never saw it cut. transformers mends that only
    when asked, and then mends any large vocabulary of such a model, so we choose when to ask.
    """
    keywords = {"local_files_only": True, "trust_remote_code": False}
    config = read_json(str(folder), folder / "config.json") or {}
    settings = read_json(str(folder), folder / "tokenizer_config.json") or {}
    if config.get("model_type") not in _MISTRAL_TYPES or "fix_mistral_regex" in settings:
        return loader.from_pretrained(folder, **keywords)
    loaded = loader.from_pretrained(folder, fix_mistral_regex=False, **keywords)
    if _is_tekken(loaded.backend_tokenizer):
        return loader.from_pretrained(folder, fix_mistral_regex=True, **keywords)
    return loaded


def _is_tekken(backend: tokenizers.Tokenizer) -> bool:
    """Tells whether a Mistral's tokenizer is the byte-level one that Mistral calls Tekken."""
    steps = backend.pre_tokenizer
    return (
        backend.get_vocab_size() > _MIN_TEKKEN_TOKENS
        and isinstance(steps, tokenizers.pre_tokenizers.Sequence)
        and isinstance(steps[0], tokenizers.pre_tokenizers.Split)
        and all(backend.token_to_id(mark) != at for mark, at in _OTHER_VOCABULARIES.items())
    )


def _by_name(templates: object) -> dict[str, str]:
    """Returns chat templates by name. A lone one is the default."""
    if isinstance(templates, str):
        return {"default": templates}
    return templates if isinstance(templates, dict) else {}
