"""Reads the chat template and the named special tokens that come with a tokenizer."""

import json
from pathlib import Path
from typing import Any

import jinja2

from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.textfile import read_text
from warmfleet.frontend.chat import ChatTemplate, compile_template


def _special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and their kin, as templates name them."""
    named = _read_json(folder / "special_tokens_map.json")
    named |= _read_json(folder / "tokenizer_config.json")
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in named.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_chat_template(folder: Path, override: Path | None) -> ChatTemplate:
    special_tokens = _special_tokens(folder)
    if override is None:
        sources = _model_templates(folder)
        return ChatTemplate(sources.get("default"), special_tokens, sources.get("tool_use"))
    source = read_text(override)
    if not source.strip():
        raise ConfigError(f"The chat template {override} is empty.")
    try:
        compile_template(source)
    except jinja2.TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise ConfigError(f"Chat template {override}, line {error.lineno}: {problem}.") from None
    return ChatTemplate(source, special_tokens)


def _model_templates(folder: Path) -> dict[str, str]:
    if (folder / "chat_template.jinja").is_file():
        return {"default": read_text(folder / "chat_template.jinja")}
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = _read_json(folder / name).get("chat_template")
        if isinstance(found, str):
            return {"default": found}
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
    return {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} is not a JSON object.")
    return value
