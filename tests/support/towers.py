"""Small generated checkpoints with vision towers, and what transformers makes of their prompts."""

import atexit
import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.gemma4_unified import modeling_gemma4_unified

from support.engines import Driver, Oracle, make_submission, with_images
from support.families import FAMILIES, SHAPE, randomize
from support.pictures import picture, saved
from warmfleet.core.options import EngineOptions
from warmfleet.models import open_checkpoint
from warmfleet.models.images import read_image_processor
from warmfleet.wire.generation import ImageSpan
from warmfleet.workers.runner.tower import plan_tower
from warmfleet.workers.torch.tower import TorchTower

PLACEHOLDER = 250
_OTHER_MEDIA = {"video_token_id": 251, "audio_token_id": 252}
_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2}
_QWEN_VIT = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
_QWEN_VIT |= {"out_hidden_size": 64, "patch_size": 4}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
_QWEN_PIXELS = {"size": {"shortest_edge": 64, "longest_edge": 8192}, "patch_size": 4}
_AXES = {"head_dim": 16, "num_hidden_layers": 3}
_AXES["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_QWEN35_AXES = {"rope_parameters": _AXES["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_GEMMA4_VIT = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
_GEMMA4_VIT |= {"position_embedding_size": 64, "standardize": True, "use_clipped_linears": True}
_GEMMA4_PIXELS = {"max_soft_tokens": 70, "patch_size": 4}
_TWO_WAY = {"use_bidirectional_attention": "vision"}


def _text(family, **changes):
    return FAMILIES[family][2] | changes


# By name: the model's type, its own keys, its text model's and its tower's, and the settings of its
# processor and its image processor.
TOWERS = {
    "smolvlm": (
        "idefics3",
        {"scale_factor": 2},
        {"model_type": "llama", "pad_token_id": 0},
        _VIT | {"image_size": 32, "patch_size": 8},
        {"image_seq_len": 4},
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {},
        _AXES,
        _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]},
        {},
        _QWEN_PIXELS,
    ),
    "qwen3-vl": ("qwen3_vl", {}, _AXES, _QWEN3_VIT, {}, _QWEN_PIXELS),
    "qwen3-vl-moe": ("qwen3_vl_moe", {}, _AXES | _EXPERTS, _QWEN3_VIT, {}, _QWEN_PIXELS),
    "qwen3.5": ("qwen3_5", {}, _text("qwen3.5", **_QWEN35_AXES), _QWEN3_VIT, {}, _QWEN_PIXELS),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        {},
        _text("qwen3.5-moe", **_QWEN35_AXES),
        _QWEN3_VIT,
        {},
        _QWEN_PIXELS,
    ),
    "gemma-3": (
        "gemma3",
        {"mm_tokens_per_image": 36},
        _text("gemma-3"),
        _VIT | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        {"image_seq_length": 36},
        {"size": {"height": 48, "width": 48}},
    ),
    "gemma-4": ("gemma4", {}, _text("gemma-4"), _GEMMA4_VIT, {}, _GEMMA4_PIXELS),
    "gemma-4-moe": (
        "gemma4",
        {},
        _text("gemma-4-moe", **_TWO_WAY),
        _GEMMA4_VIT,
        {},
        _GEMMA4_PIXELS,
    ),
    "gemma-4-unified": (
        "gemma4_unified",
        {},
        _text("gemma-4", hidden_size_per_layer_input=0, **_TWO_WAY),
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        {},
        _GEMMA4_PIXELS,
    ),
    "mistral-small-3": (
        "mistral3",
        {},
        {"model_type": "mistral", "sliding_window": None},
        _VIT | {"model_type": "pixtral", "image_size": 96, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
        {"size": {"longest_edge": 96}, "patch_size": 4},
    ),
}

_SESSION = tempfile.TemporaryDirectory(prefix="towers-")
atexit.register(_SESSION.cleanup)


@functools.cache
def tower_folder(name):
    """Written once for all tests, so none may change it."""
    model_type, outer, text, tower, prompt_settings, settings = TOWERS[name]
    keys = {"text_config": SHAPE | text, "vision_config": tower, "tie_word_embeddings": False}
    keys |= outer | _OTHER_MEDIA | {"image_token_id": PLACEHOLDER}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(keys)))
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for key, buffer in model.named_buffers():
        if key.endswith(("std_scale", "std_bias")):  # Gemma 4 leaves them unset.
            buffer.fill_(0.5)
        if key.endswith(("put_min", "put_max")):
            buffer.fill_(-3.0 if key.endswith("min") else 3.0)
    folder = Path(_SESSION.name) / name
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(prompt_settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def load_tower(folder, num_threads=1, where="cpu", dtype=torch.float32):
    plan = plan_tower(EngineOptions(), open_checkpoint(str(folder)))
    return TorchTower(plan, torch.device(where), dtype, num_threads)


def prompt_of(folder, *parts):
    """Returns the tokens and the spans of lists of tokens and pictures."""
    processor = read_image_processor(open_checkpoint(str(folder)))
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        layout = processor.layout(*part.size, str)
        run = [PLACEHOLDER] * layout.num_rows
        if type(processor).__name__ in ("TiledImages", "PixtralImages"):
            run[4:4] = [7, 8]  # These have text between their tiles, or their lines.
        file = saved(part)
        spans.append(ImageSpan(len(tokens), len(run), file, layout.grid, file))
        tokens += run
    return tokens, tuple(spans)


@functools.cache
def _reference_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(folder, tokens, spans):
    """Returns transformers' log-probabilities after each token, from one pass over them all."""
    model = _reference_model(str(folder))
    processor = read_image_processor(open_checkpoint(str(folder)))
    pictures = [processor.preprocess(span.file) for span in spans]
    inputs = {key: _joined(key, [each[key] for each in pictures]) for key in pictures[0]}
    inputs = {key: each for key, each in inputs.items() if key.startswith(("pixel", "image"))}
    ids = torch.tensor([tokens])
    model_type = model.config.model_type
    if model_type.startswith(("qwen", "gemma")):
        kinds = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
        inputs[kinds] = (ids == PLACEHOLDER).int()
    if model_type == "gemma4_unified":
        # It has two masks. That of its `forward` is not the one that it documents, and Gemma 4 has.
        blocks = modeling_gemma4_unified.get_block_sequence_ids_for_mask(inputs[kinds], "cpu")
        inputs["attention_mask"] = modeling_gemma4_unified.create_masks_for_vision_model(
            model.config.text_config, torch.zeros(*ids.shape, 1), None, None, None, blocks
        )
    with torch.inference_mode():
        return model(input_ids=ids, **inputs).logits[0].log_softmax(-1).numpy()


def _joined(key, arrays):
    """Batches one input of several pictures, as transformers' processors do."""
    if key == "pixel_attention_mask" or arrays[0].ndim == 5:
        return torch.tensor(np.concatenate(arrays, axis=1))
    if arrays[0].ndim == 4:
        shape = np.max([each.shape for each in arrays], axis=0)
        arrays = [np.pad(each, [(0, n) for n in shape - each.shape]) for each in arrays]
    return torch.tensor(np.concatenate(arrays))


def _text_tokens(count, seed):
    return np.random.default_rng(seed).integers(9, PLACEHOLDER, count).tolist()


def ask_about_images(runner, folder, tower, chunk_tokens, **options):
    """Asks of two pictures, then something else of them, and then something of the first alone.

    Returns each answer's prompt and spans with it. The later two begin with hits inside an image.
    """
    oracle = Oracle()
    driver = Driver(
        runner,
        tower=tower,
        drafter=oracle,
        max_num_seqs=8,
        long_prefill_token_threshold=chunk_tokens,
        **options,
    )
    first = _text_tokens(5, 0), picture(1, 56, 40)
    both = *first, _text_tokens(3, 1), picture(2, 32, 72)
    # The model must not write a placeholder, which transformers would want an image for.
    sampling = {"logprobs": 0, "logit_bias": tuple((each, -99.0) for each in range(250, 253))}
    asked = []
    for parts in (*both, _text_tokens(9, 2)), (*both, _text_tokens(2, 3)), (*first, [9]):
        tokens, spans = prompt_of(folder, *parts)
        for prompt_logprobs in (None,) if asked else (0, None):
            submission = make_submission(driver.spec, tokens, 6, **sampling)
            submission = with_images(submission, spans, driver.spec)
            submission = replace(
                submission, sampling=replace(submission.sampling, prompt_logprobs=prompt_logprobs)
            )
            answer = driver.send(submission)
            driver.run()
            assert answer.failure is None, answer.failure
            oracle.texts.append(tokens + answer.tokens[0])  # The repeat gets drafts.
            asked.append((tokens, spans, answer))
    return driver, asked


def logprobs_of(answer):
    """Returns those of its prompt, if it asked for them, and of the tokens that it generated."""
    scores = answer.start.prompt_logprobs
    chosen = [each.chosen for each in answer.logprobs[0]]
    return np.concatenate(chosen if scores is None else [scores.chosen, *chosen])


def assert_sees_like_transformers(runner, folder, tower=None, tolerance=1e-3):
    driver, asked = ask_about_images(runner, folder, tower or load_tower(folder), chunk_tokens=23)
    for tokens, spans, answer in asked:
        whole = tokens + answer.tokens[0]
        expected = reference_logprobs(folder, whole, spans)[np.arange(len(whole) - 1), whole[1:]]
        ours = logprobs_of(answer)
        np.testing.assert_allclose(ours, expected[-len(ours) :], atol=tolerance)
    assert asked[1][2].report.hit_local and driver.stats.encoded_images == 2
    return asked
