"""Reads the values of options in the spellings that vLLM takes, such as `8k` or a JSON object.

Each reader is a pydantic validator, so it reports a wrong value with `ValueError`.
"""

import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

DraftKind = Literal["ngram", "mtp", "eagle3"]

# vLLM's ways to draft tokens with no model, by looking for what followed the same tokens before.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "[ngram]", "suffix")
_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#*\s]+", re.ASCII)
_HOST = re.compile(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", re.ASCII)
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
    """Holds the part of vLLM's `--speculative-config` that needs no whole model to draft with."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str | None = None
    model: str | None = None  # of an EAGLE-3 head. vLLM also takes a lookup method's name here.
    revision: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    prompt_lookup_min: int | None = Field(default=None, ge=1)
    prompt_lookup_max: int | None = Field(default=None, ge=1)
    # A fleet sets this when its weights are updated, since a trainer often drops the MTP head.
    allow_missing_head: bool = False

    @property
    def kind(self) -> DraftKind:
        """Returns the source of drafts that was asked for."""
        return _draft_kind(self.method, self.model)

    @field_validator("model")
    @classmethod
    def _make_a_folder_absolute(cls, model: str | None) -> str | None:
        """Makes a folder's path absolute, since a worker has another working directory."""
        is_folder = model not in _LOOKUP_METHODS and model and os.path.isdir(model)
        return os.path.abspath(model) if model and is_folder else model

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_methods(cls, keys: Any) -> Any:
        """Refuses a draft model. It runs first, or that model's keys would be called unknown."""
        if isinstance(keys, dict):
            _draft_kind(keys.get("method"), keys.get("model"))
        return keys


def _draft_kind(method: object, model: object) -> DraftKind:
    """Reads vLLM's `method` and `model`, either of which may imply the other."""
    if method is None and model is None:
        raise ValueError("needs a method, such as 'ngram'")
    if method in (None, *_LOOKUP_METHODS) and model in (None, *_LOOKUP_METHODS):
        return "ngram"
    if method == "mtp" or str(method).endswith("_mtp"):
        if model is not None:
            raise ValueError(f"method {method!r} takes no model: the head is in the checkpoint")
        return "mtp"
    if method == "eagle3" or (method is None and "eagle3" in str(model).lower()):
        if not model:
            raise ValueError("method 'eagle3' needs the head's model")
        return "eagle3"
    asked = f"model {model!r}" if method in (None, *_LOOKUP_METHODS) else f"method {method!r}"
    raise ValueError(
        f"{asked} is not implemented, because no draft model can be run; "
        "use the method 'ngram', 'mtp' or 'eagle3'"
    )


def read_dtype(value: object) -> str:
    """Reads a dtype's name, one of vLLM's other names for it, or a `torch.dtype`."""
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def read_count(value: object) -> object:
    """Reads a count with a suffix, as vLLM does: `8k` is 8,000 and `8K` is 8,192."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([kmKM])", str(value).strip())
    return int(Decimal(found[1]) * _UNITS[found[2]]) if found else value


def read_length(value: object) -> object:
    """Reads `--max-model-len`, for which `auto` and -1 leave it unset."""
    return None if str(value) in ("auto", "-1") else read_count(value)


def read_directory(value: object, as_path: Callable[[object], Path | None]) -> Path | None:
    """Makes a path absolute, since an actor has another working directory. "" leaves it unset."""
    path = None if value == "" else as_path(value)
    if path is None:
        return None
    if "\0" in str(path):
        raise ValueError("a path has no null character")
    return Path(os.path.abspath(os.path.expanduser(path)))


def read_names(value: object) -> object:
    """Reads a list of one name as that name."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def read_media_limits(limits: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Returns a count for each kind of media. vLLM also takes an object that has a `count`."""
    counts: dict[str, JsonValue] = {}
    for kind, limit in limits.items():
        count = limit.get("count") if isinstance(limit, dict) else limit
        if type(count) is not int or count < 0:
            raise ValueError(f"{kind!r} needs a count of 0 or more")
        if kind != "image" and count:
            raise ValueError(f"{kind!r} is not implemented, because a model gets only images")
        counts[kind] = count
    return counts


def read_hosts(texts: list[str]) -> list[str]:
    """Returns names or addresses of hosts, in the form in which `urlsplit` gives a URL's host."""
    hosts = [text.lower().removeprefix("[").removesuffix("]") for text in texts]
    for host in hosts:
        # Anything else would match no URL, and so would fail in silence.
        if not _HOST.fullmatch(host):
            raise ValueError(f"{host!r} is not a host like images.example.com, with no port")
    return hosts


def read_generation_source(source: object) -> object:
    """Makes a folder's path absolute, since a gateway process has another working directory."""
    if source in ("auto", "vllm") or not isinstance(source, str | os.PathLike):
        return source
    if source == "" or "\0" in str(source):
        raise ValueError("must be auto, vllm or a folder")
    return os.path.abspath(os.path.expanduser(source))


def read_origins(texts: list[str]) -> list[str]:
    """Returns origins as browsers send them. Each text is one, or vLLM's JSON list of them."""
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
