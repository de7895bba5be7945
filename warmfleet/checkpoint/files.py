"""The small files that describe a model, by name or pattern."""

import json
from pathlib import Path
from typing import Any

from warmfleet.core.errors import ModelError

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENIZER = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # where NVIDIA's Model Optimizer says what it quantized
# The forms that a tokenizer comes in, best first.
VOCABULARIES = ((TOKENIZER,), ("tokenizer.model",), ("vocab.json", "merges.txt"))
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
)


def vocabulary_files(folder: Path) -> list[Path]:
    """Those of the best form that is there, if any is."""
    forms = ([folder / name for name in names] for names in VOCABULARIES)
    return next((paths for paths in forms if all(map(Path.is_file, paths))), [])


def read_json(model: str, path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())  # From bytes, it detects a BOM and UTF-16.
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"The {path.name} of {model} cannot be read: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"The {path.name} of {model} is not a JSON object.")
    return value
