"""Names and reads the small files that describe a model, and notices when a file changes."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from warmfleet.core.errors import ModelError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER = "tokenizer.json"
TIKTOKEN = "tiktoken.model"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # where NVIDIA's Model Optimizer says what it quantized
# transformers looks for an image processor's settings in the first, and then in the second.
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json")
ADDED_TOKEN_FILES = (TOKENIZER, "tokenizer_config.json", "added_tokens.json")
# The forms that a tokenizer comes in, best first.
VOCABULARIES = ((TOKENIZER,), ("tokenizer.model",), ("vocab.json", "merges.txt"), (TIKTOKEN,))
# A model may lack any of these but the first, and people edit them.
SETTINGS = (
    "config.json",
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *PROCESSOR_CONFIGS,
    # sentence-transformers' files
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
)


def vocabulary_files(folder: Path) -> list[Path]:
    """Returns the files of the best form of tokenizer that the folder has, if it has any."""
    for names in VOCABULARIES:
        paths = [folder / name for name in names]
        if all(path.is_file() for path in paths):
            return paths
    return []


def read_json(model: str, path: Path) -> dict[str, Any] | None:
    """Returns the object in a model's JSON file, or None if there is no such file."""
    try:
        value = json.loads(path.read_bytes())  # From bytes, it detects a BOM and UTF-16.
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"The {path.name} of {model} cannot be read: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"The {path.name} of {model} is not a JSON object.")
    return value


def read_added_tokens(name: str, folder: Path, *, with_padding: bool = True) -> dict[int, str]:
    """Returns, by id, the tokens that a folder's tokenizer adds to its vocabulary.

    It does not load the tokenizer. Releases of transformers differ in which file lists them.
    """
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


class FileStamp(NamedTuple):
    """What the file system says about one version of a file."""

    inode: int
    num_bytes: int
    modified_ns: int
    # A copy can restore the time of modification, as `cp -p` does, but never this one.
    changed_ns: int

    @staticmethod
    def of(file: Path | int) -> "FileStamp":
        """Returns the stamp of a path, or of an open file's descriptor."""
        found = os.stat(file)
        return FileStamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class FileChangedError(ModelError):
    """Says that a file was replaced, rewritten or deleted while it was being read."""

    @staticmethod
    def of(path: Path) -> "FileChangedError":
        """Returns the error that says what became of the file at `path`."""
        if not os.path.exists(path):
            return FileChangedError(f"The file {path} is gone; it went while it was being read.")
        return FileChangedError(
            f"The file {path} changed while it was being read; try again once it has been written."
        )


@contextlib.contextmanager
def unchanged_files(paths: Iterable[Path]) -> Iterator[None]:
    """Raises `FileChangedError` if one of the files changes, appears or goes during the block."""
    before = {path: _stamp_if_present(path) for path in paths}

    def check() -> None:
        for path, stamp in before.items():
            if _stamp_if_present(path) != stamp:
                raise FileChangedError.of(path)

    try:
        yield
    except Exception:
        # A reader can fail in any way on a file that is half written, so name the real cause.
        check()
        raise
    check()


def _stamp_if_present(path: Path) -> FileStamp | None:
    try:
        return FileStamp.of(path)
    except OSError:
        return None
