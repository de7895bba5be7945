"""Small checkpoints that embed or score, as transformers and sentence-transformers write them."""

import functools
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from support.checkpoints import real_model
from warmfleet.wire.generation import Pooling
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import PoolingPlan
from warmfleet.workers.runner.probes import probe_step

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HIDDEN = 40  # with heads of 20, so that nothing fills whole vectors
_WORDS = "the river city glass unbelievably naïve 北京 ship trade 1999 , . Ink map Über salt"


def texts(count, most_words=40, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(_WORDS.split(), k=rng.randint(1, most_words))) for _ in range(count)
    ]


@functools.cache
def downloaded(name):
    return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _save(model, folder, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():  # Biases and norms have to matter too.
        tensor.data.normal_(float("norm.weight" in name.lower()), 0.2, generator=generator)
    model.save_pretrained(folder)
    return model.eval()


def write_encoder(folder, architecture="BertModel", with_tokenizer=True, seed=0, **keys):
    """Returns transformers' model. It has BERT's tokenizer, whatever its type."""
    kind = getattr(transformers, architecture)
    config = kind.config_class(
        vocab_size=30522 if with_tokenizer else 100,
        hidden_size=HIDDEN,
        intermediate_size=72,
        num_hidden_layers=2,
        num_attention_heads=2,
        **{"max_position_embeddings": 130, "num_labels": 1} | keys,
    )
    if with_tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(Path(downloaded(EMBEDDER), name), folder / name)
    return _save(kind(config), folder, seed)


def _write_qwen3_tokenizer(folder, architecture):
    """As in Qwen3-Embedding, a bare model's texts end with a special token."""
    tokenizer = Tokenizer.from_file(str(Path(real_model(), "tokenizer.json")))
    if architecture == "Qwen3Model":
        end = "<|endoftext|>"
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "pad_token": "<|endoftext|>"}
    settings["add_bos_token"] = False  # As in Qwen's own. It must not undo the ending above.
    write_json(folder / "tokenizer_config.json", settings)
    return tokenizer.get_vocab_size()


def write_qwen3(folder, architecture, with_tokenizer=True, seed=0, **keys):
    """Returns transformers' model."""
    config = transformers.Qwen3Config(
        vocab_size=_write_qwen3_tokenizer(folder, architecture) if with_tokenizer else 100,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        num_labels=1,
        **keys,
    )
    return _save(getattr(transformers, architecture)(config), folder, seed)


def write_modules(folder, pooling, dense=(), normalize=True, hidden=HIDDEN, **settings):
    """Adds sentence-transformers' files. `dense` has inputs, outputs and activation for each."""
    modules = [("Pooling", {"word_embedding_dimension": hidden, **pooling})]
    for num_inputs, num_outputs, activation in dense:
        keys = {"in_features": num_inputs, "out_features": num_outputs, "bias": True}
        modules.append(("Dense", keys | {"activation_function": f"torch.nn.{activation}"}))
    modules += [("Normalize", None)] * normalize
    listed = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    ]
    rng = np.random.default_rng(0)
    for index, (kind, keys) in enumerate(modules, start=1):
        path = f"{index}_{kind}"
        class_name = f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": class_name})
        if keys is not None:
            write_json(folder / path / "config.json", keys)
        if kind == "Dense":
            shape = (keys["out_features"], keys["in_features"])
            weights = {
                "linear.weight": rng.normal(0, 0.2, shape),
                "linear.bias": rng.random(shape[0]),
            }
            weights = {name: values.astype(np.float32) for name, values in weights.items()}
            save_file(weights, folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", settings)


def pool_in_one_step(runner, prompts, pair_starts=None):
    """Returns an encoder's raw result for each list of ids: a score if it is given pairs."""
    lengths = [len(prompt) for prompt in prompts]
    requests = [Pooling(dimensions=HIDDEN, use_activation=False)] * len(prompts)
    if pair_starts is not None:
        requests = [Pooling(True, start, use_activation=False) for start in pair_starts]
    plan = replace(
        probe_step(runner.info, lengths, lengths, np.zeros((len(prompts), 1), np.int32)),
        token_ids=np.concatenate(prompts).astype(np.int32),
        pooling=PoolingPlan(np.arange(len(prompts), dtype=np.int32), tuple(requests)),
    )
    return np.array(run_step(runner, plan).pooled)


@torch.no_grad()
def assert_encodes_like_transformers(runner, model, tolerance):
    """Compares a step of mixed lengths with transformers' result for each text alone."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 100, length) for length in (2, 33, 5, 128, 32, 17, 3, 64, 31)]
    pair_starts = [len(prompt) // 2 for prompt in prompts]
    is_classifier = hasattr(model, "classifier")
    expected = []
    for prompt, start in zip(prompts, pair_starts, strict=True):
        ids = torch.tensor(prompt)[None]
        if is_classifier:
            types = (torch.arange(len(prompt))[None] >= start) * (model.config.type_vocab_size - 1)
            expected.append(model(ids, token_type_ids=types).logits[0])
        else:
            expected.append(model(ids).last_hidden_state[0].mean(0))
    found = pool_in_one_step(runner, prompts, pair_starts if is_classifier else None)
    np.testing.assert_allclose(found, torch.stack(expected), atol=tolerance, rtol=0)


ENCODERS = [
    ("BertModel", {}),
    ("BertForSequenceClassification", {"hidden_act": "relu"}),
    ("XLMRobertaModel", {"hidden_act": "gelu_new"}),
    ("XLMRobertaForSequenceClassification", {"type_vocab_size": 1, "layer_norm_eps": 1e-2}),
]
