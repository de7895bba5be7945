"""Reads how a model turns its hidden states into an embedding, or into a pair's score.

A checkpoint of sentence-transformers lists its modules in modules.json, each with a folder:

    Transformer -> Pooling -> Dense ... -> Normalize      an embedding model
    Transformer -> LogitScore                             a decoder that reranks

A checkpoint without that file is known by the architecture in its config.json.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from warmfleet.core.errors import ModelError
from warmfleet.models.files import WEIGHTS, read_json
from warmfleet.models.keys import Json, invalid, unsupported
from warmfleet.models.tokenizer import load_tokenizer

MODULES = "modules.json"
CLASSIFIER_SUFFIX = "ForSequenceClassification"

# Each mode by its key in older files. Several modes are joined in this order.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU")  # classes of torch.nn
_MODULE_ORDER = re.compile(r"Transformer( LogitScore| Pooling( Dense)*( Normalize)?)?")
_MODULE_FOLDER = re.compile(r"\d+_\w+", re.ASCII)  # as `files.SETTINGS` finds them


@dataclass(frozen=True, slots=True)
class Dense:
    """A linear layer on the pooled vector, with its activation."""

    module: str  # whose `weight` it reads, and whose `bias` if there is one
    size: int  # of its output
    activation: str = "Identity"


@dataclass(frozen=True, slots=True)
class TokenLogOdds:
    """The logit of one token less that of another, from a decoder's own head."""

    true_token_id: int
    false_token_id: int | None


Head: TypeAlias = tuple[Dense | TokenLogOdds, ...]  # applied in order to the pooled vector


@dataclass(frozen=True, slots=True)
class PoolingConfig:
    """Says what a model that generates nothing does with a text, before and after its layers."""

    is_encoder: bool
    modes: tuple[str, ...]  # how the tokens' states become one vector
    embedding_head: Head | None = None  # None if it gives no embeddings
    score_head: Head | None = None  # None if it scores no pairs
    normalizes: bool = False  # its embeddings
    score_activation: str = "Sigmoid"
    max_length: int | None = None  # in tokens, if it was trained for fewer than it has positions
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # to put before a text, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # whether such a prompt's tokens count in the pooling

    @property
    def weight_files(self) -> list[str]:
        """The weight files of the modules that have a folder of their own."""
        steps = (*(self.embedding_head or ()), *(self.score_head or ()))
        modules = (step.module for step in steps if isinstance(step, Dense))
        return [f"{module.partition('/')[0]}/{WEIGHTS}" for module in modules if "/" in module]

    def embedding_size(self, hidden_size: int) -> int:
        """Returns the length of an embedding, or 0 if the model gives none."""
        if self.embedding_head is None:
            return 0
        sizes = [step.size for step in self.embedding_head if isinstance(step, Dense)]
        return sizes[-1] if sizes else hidden_size * len(self.modes)

    def describe(self) -> str:
        """Returns all of it as the text that the model's fingerprint covers."""
        return json.dumps(asdict(self), sort_keys=True)


class _Module(NamedTuple):
    """An entry of modules.json, with the config.json of its folder."""

    kind: str  # the name of its class
    folder: str
    keys: Json


def architecture_of(raw: Json) -> str:
    """Returns the class that a config.json names, or "" if it names none."""
    named = raw.get("architectures")
    return str(named[0]) if named and isinstance(named, list) else ""


def read_pooling(name: str, folder: Path, raw: Json, is_encoder: bool) -> PoolingConfig:
    """Reads the files of the model `name`, whose config.json is `raw`.

    It raises `ModelError`, or `RefusedKeyError`, for whatever it cannot follow.
    """
    modules = _read_modules(name, folder)
    settings = read_json(name, folder / "config_sentence_transformers.json") or {}
    if len(modules) > 1:
        config = _from_modules(modules, settings.get("model_type") == "CrossEncoder", is_encoder)
    elif architecture_of(raw).endswith(CLASSIFIER_SUFFIX):
        config = _classifier(raw, is_encoder)
    elif is_encoder:
        config = PoolingConfig(True, ("mean",), embedding_head=(), normalizes=True)
    else:
        config = _plain_decoder(folder, raw)
    if not is_encoder and (config.modes != ("lasttoken",) or raw.get("is_causal") is False):
        raise ModelError(
            f"Model {name} is a decoder that attends both ways, or pools more than its last "
            "token, which warmfleet does not implement."
        )

    transformer = read_json(name, folder / "sentence_bert_config.json") or {}
    tokenizer = read_json(name, folder / "tokenizer_config.json") or {}
    max_length = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    prompts = {key: text or "" for key, text in _mapping(settings.get("prompts")).items()}
    default_prompt_name = settings.get("default_prompt_name")
    if not all(isinstance(text, str) for text in prompts.values()):
        raise unsupported("prompts", prompts)
    if default_prompt_name not in (None, *prompts):
        raise unsupported("default_prompt_name", default_prompt_name)
    return replace(
        config,
        score_activation=_score_activation(raw, settings),
        max_length=max_length if isinstance(max_length, int) and max_length > 0 else None,
        lowercases=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt_name=default_prompt_name,
    )


def _read_modules(name: str, folder: Path) -> list[_Module]:
    """Lists the modules that change a result, or none if there is no modules.json."""
    try:
        listed = json.loads((folder / MODULES).read_bytes())
        entries = [(str(each["type"]), str(each["path"])) for each in listed]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ModelError(f"The {MODULES} of {name} cannot be read: {error!r}.") from None

    modules = []
    for kind, path in entries:
        # A class from elsewhere keeps its whole name, and so is never taken for one of these.
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        if path and (kind == "Transformer" or not _MODULE_FOLDER.fullmatch(path)):
            raise unsupported(f"the folder of its module {kind}", path)
        keys = read_json(name, folder / path / "config.json") if path else {}
        if keys is None and kind in ("Pooling", "Dense", "LogitScore"):
            raise ModelError(f"Model {name} lacks {path}/config.json.")
        if kind != "Dropout":
            modules.append(_Module(kind, path, keys or {}))
    kinds = [module.kind for module in modules]
    if not _MODULE_ORDER.fullmatch(" ".join(kinds)):
        raise unsupported(MODULES, kinds)
    return modules


def _from_modules(modules: list[_Module], scores: bool, is_encoder: bool) -> PoolingConfig:
    """Follows the modules after the transformer. If the model `scores`, they end in one number."""
    first = modules[1]
    if first.kind == "LogitScore":
        true_id = first.keys.get("true_token_id")
        false_id = first.keys.get("false_token_id")
        if is_encoder or not isinstance(true_id, int) or not isinstance(false_id, int | None):
            raise unsupported("its module LogitScore", dict(first.keys))
        return PoolingConfig(False, ("lasttoken",), score_head=(TokenLogOdds(true_id, false_id),))

    head = tuple(_dense(module) for module in modules if module.kind == "Dense")
    if scores and not (head and head[-1].size == 1):
        raise unsupported("the number of labels", head[-1].size if head else None)
    return PoolingConfig(
        is_encoder,
        _modes(first.keys),
        embedding_head=None if scores else head,
        score_head=head if scores else None,
        normalizes=modules[-1].kind == "Normalize",
        pools_prompt=bool(first.keys.get("include_prompt", True)),
    )


def _modes(keys: Json) -> tuple[str, ...]:
    stated = keys.get("pooling_mode") or [mode for key, mode in _MODES.items() if keys.get(key)]
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if not all(mode in _MODES.values() for mode in modes):
        raise unsupported("pooling_mode", stated)
    return modes or ("mean",)


def _dense(module: _Module) -> Dense:
    keys = module.keys
    size = keys.get("out_features")
    if not isinstance(size, int) or size < 1:
        raise invalid(f"out_features in {module.folder}")
    for key, usual in (("use_residual", False), ("module_input_name", "sentence_embedding")):
        if keys.get(key, usual) != usual:
            raise unsupported(key, keys[key])
    activation = _activation(keys.get("activation_function", "torch.nn.Tanh"))
    return Dense(f"{module.folder}/linear", size, activation)


def _classifier(raw: Json, is_encoder: bool) -> PoolingConfig:
    """Describes the head that transformers puts on a model to classify sequences."""
    num_labels = len(_mapping(raw.get("id2label"))) or raw.get("num_labels", 2)
    if num_labels != 1:
        raise unsupported("the number of labels", num_labels)
    if not is_encoder:
        return PoolingConfig(False, ("lasttoken",), score_head=(Dense("score", 1),))
    hidden, last = ("classifier.dense", "classifier.out_proj")
    if raw["model_type"] == "bert":
        hidden, last = ("pooler.dense", "classifier")
    head = (Dense(hidden, raw["hidden_size"], "Tanh"), Dense(last, 1))
    return PoolingConfig(True, ("cls",), score_head=head)


def _plain_decoder(folder: Path, raw: Json) -> PoolingConfig:
    """Describes a decoder whose files say nothing of pooling.

    Qwen3-Reranker was published as such, and nothing tells it from another Qwen3. So any Qwen3
    with a head scores a pair as that does: by whether it would answer "yes" or "no".
    """
    config = PoolingConfig(False, ("lasttoken",), embedding_head=(), normalizes=True)
    if architecture_of(raw) != "Qwen3ForCausalLM":
        return config
    yes, no = map(load_tokenizer(folder).backend.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        return config
    return replace(config, score_head=(TokenLogOdds(yes, no),))


def _score_activation(raw: Json, settings: Json) -> str:
    """Finds a score's activation, in any of the places where releases have written it."""
    stated = (
        settings.get("activation_fn")
        or _mapping(raw.get("sentence_transformers")).get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    return _activation(stated) if stated else "Sigmoid"


def _activation(path: object) -> str:
    """Returns the name in a path such as `torch.nn.Tanh`, which is never imported."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise unsupported("an activation", path)
    return name


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
