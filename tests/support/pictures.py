"""Pictures, and checkpoints with no weights that are good for preparing prompts with images."""

import base64
import importlib
import io
import json
import sys
from unittest import mock

import numpy as np
from PIL import Image

from support.templates import END, byte_tokenizer


def picture(seed=0, width=96, height=64):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(noise)


def saved(image, kind="PNG", **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(image):
    """Returns the part of a chat for a picture, a file's bytes or a URL."""
    file = saved(image) if isinstance(image, Image.Image) else image
    url = data_url(file) if isinstance(file, bytes) else file
    return {"type": "image_url", "image_url": {"url": url}}


def said(role, *pieces, **keys):
    """Returns a message of texts and pictures."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else image_part(each)
        for each in pieces
    ]
    return {"role": role, "content": parts, **keys}


def template(marker, roles=("system", "user", "assistant", "tool")):
    """Returns a chat template that writes `marker` for the images of these roles."""
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{marker}' if part.type == 'image' and m.role in {list(roles)} }}}}"
        "{{ part.text }}{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}" + END + "{% endfor %}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )


_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_FRAMES = [
    "<boi>",
    "<eoi>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "<global-img>",
    "<fake_token_around_image>",
]
_TOKENIZER = byte_tokenizer(
    [END, "<|turn|>", "<end_of_utterance>", "<|video|>", *_FRAMES, *_TILES],
    # As in Gemma's vocabulary, the blank lines around an image merge with the text's own.
    plain=["\n\n", "\n\n\n", "<image>"],
)
_QWEN = {"min_pixels": 3136, "max_pixels": 50176}
_QWEN3 = {"size": {"shortest_edge": 4096, "longest_edge": 65536}, "patch_size": 16}
# For each type of model: transformers' processor, its settings, and those of its image processor.
READERS = {
    "idefics3": (
        "Idefics3",
        {"image_seq_len": 4},
        {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen2_5_vl": ("Qwen2_5_VL", {}, _QWEN),
    "qwen3_vl": ("Qwen3VL", {}, _QWEN3),
    "qwen3_5": ("Qwen3VL", {}, _QWEN3),
    "gemma3": ("Gemma3", {"image_seq_length": 16}, {"size": {"height": 32, "width": 32}}),
    "gemma4": ("Gemma4", {}, {"max_soft_tokens": 70, "patch_size": 4}),
    "mistral3": (
        "Pixtral",
        {"patch_size": 14, "spatial_merge_size": 2, "image_token": "<image>"},
        {"size": {"longest_edge": 280}, "patch_size": 14},
    ),
}
_TEXT_TYPES = {"idefics3": "llama", "mistral3": "mistral"}


def write_reader(folder, model_type, source=None):
    """Writes the settings and the tokenizer of a model that reads images, and returns its path."""
    import transformers

    text_type = _TEXT_TYPES.get(model_type, f"{model_type}_text")
    sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _TOKENIZER.get_vocab_size())
    text = transformers.AutoConfig.for_model(text_type, **sizes)
    config = {
        "model_type": model_type,
        "text_config": text.to_dict() | {"eos_token_id": _TOKENIZER.token_to_id(END)},
        "vision_config": {},
        "image_token_id": _TOKENIZER.token_to_id("<image>"),
        "boi_token_id": _TOKENIZER.token_to_id("<boi>"),
        "eoi_token_id": _TOKENIZER.token_to_id("<eoi>"),
    }
    _, prompt_settings, settings = READERS[model_type]
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    names |= dict.fromkeys(("boa_token", "eoa_token"), END)  # Gemma 4's processor wants some.
    files = {
        "config.json": config,
        "processor_config.json": prompt_settings,
        "preprocessor_config.json": settings,
        "tokenizer_config.json": {
            "eos_token": END,
            "pad_token": END,
            "extra_special_tokens": names,
        },
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    _TOKENIZER.save(str(folder / "tokenizer.json"))
    marker = "<boi>" if model_type == "gemma3" else "<image>"
    (folder / "chat_template.jinja").write_text(source or template(marker))
    return str(folder)


def reference_processor(folder, model_type):
    """Returns transformers' own processor, without the parts that would need torchvision."""
    import transformers

    name, prompt_settings, _ = READERS[model_type]
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    backend = "Qwen2VL" if "Qwen" in name else name
    images = getattr(transformers, f"{backend}ImageProcessorPil").from_pretrained(folder)
    if name == "Pixtral":  # It imports one function from the twin of that class.
        package = "transformers.models.pixtral"
        twin = {f"{package}.image_processing_pixtral": sys.modules[type(images).__module__]}
        with mock.patch.dict(sys.modules, twin):
            kind = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    else:
        kind = getattr(transformers, f"{name}Processor")
    absent = {"feature_extractor": None, "video_processor": None} if name == "Gemma4" else {}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(
            image_processor=images,
            tokenizer=tokenizer,
            chat_template=tokenizer.chat_template,
            **prompt_settings,
            **absent,
        )
