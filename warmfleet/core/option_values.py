"""Reads the options whose value is more than one word. vLLM takes those as JSON."""

import json
import os
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

# vLLM's ways to draft tokens with no model, by looking for what followed the same tokens before.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "[ngram]", "suffix")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#*\s]+", re.ASCII)
_ROOT_PATH = re.compile(r"(/[\w.~@:+-]+)*", re.ASCII)


def _read_object(value: object) -> object:
    """Parses the JSON text of a flag or a variable. A config file and `LLM` may give a mapping."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError('must be a JSON object, such as {"name": true}')
    return parsed


# Marks an option whose value is an object. The command line and the config file look for it.
JSON_OBJECT = BeforeValidator(_read_object)
JsonObject = Annotated[dict[str, JsonValue], JSON_OBJECT]


class SpeculativeConfig(BaseModel):
    """The part of vLLM's `--speculative-config` that needs no draft model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str | None = None
    model: str | None = None  # vLLM also takes the name of a lookup method here.
    num_speculative_tokens: int | None = Field(None, ge=1, lt=2**31)
    prompt_lookup_min: int | None = Field(None, ge=1)
    prompt_lookup_max: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _refuse_draft_models(cls, keys: Any) -> Any:
        """Runs first, so that a draft model's own keys are not called unknown instead."""
        for name in ("method", "model") if isinstance(keys, dict) else ():
            if keys.get(name) not in (None, *_LOOKUP_METHODS):
                raise ValueError(
                    f"{name} {keys[name]!r} is not implemented, because no draft model or "
                    "prediction head can be run; use the method 'ngram'"
                )
        return keys

    @model_validator(mode="after")
    def _require_a_method(self) -> Self:
        if self.method is None and self.model is None:
            raise ValueError("needs a method, such as 'ngram'")
        return self


def not_implemented(cause: str) -> AfterValidator:
    """Refuses an option of vLLM with `cause`, unless its value asks for nothing."""

    def check(value: object) -> object:
        if any(value.values()) if isinstance(value, dict) else value:
            raise ValueError(f"is not implemented, because {cause}")
        return value

    return AfterValidator(check)


def check_runner(name: str) -> str:
    if name == "pooling":
        raise ValueError("pooling is not implemented, because a worker can only generate text")
    return name


def read_generation_source(source: object) -> object:
    """Makes a folder's path absolute, since a gateway process has another working directory."""
    if source in ("auto", "vllm") or not isinstance(source, str | os.PathLike):
        return source
    if source == "" or "\0" in str(source):
        raise ValueError("must be auto, vllm or a folder")
    return os.path.abspath(os.path.expanduser(source))


def read_origins(texts: list[str]) -> list[str]:
    """Each text is one origin, or vLLM's JSON list of them. Returns them as browsers send them."""
    origins = []
    for text in texts:
        try:
            listed = json.loads(text) if text.lstrip().startswith("[") else [text]
        except (ValueError, RecursionError):
            raise ValueError(f"{text!r} is not a JSON list") from None
        origins += [str(origin).lower().removesuffix("/") for origin in listed]
    for origin in origins:
        # Anything else would match no browser's `Origin` header, and so would fail in silence.
        if origin != "*" and not _ORIGIN.fullmatch(origin):
            raise ValueError(f"{origin!r} is neither * nor an origin like https://app.example.com")
    return origins


def read_root_path(text: str | None) -> str | None:
    """Returns the path with a slash before it and none after it, or None if nothing is left."""
    path = ("/" + (text or "").strip("/")).removesuffix("/")
    if not _ROOT_PATH.fullmatch(path):
        raise ValueError("must be the path of a URL, such as /llm")
    return path or None
