"""A published model that reads images, from a caller's pictures to its tokens."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from support.pictures import said
from warmfleet import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12)


def drawn(size, shape, colour):
    image = Image.new("RGB", size, "white")
    side = min(size)
    getattr(ImageDraw.Draw(image), shape)((side // 8, side // 8, side - 9, side - 9), colour)
    return image


@pytest.fixture
def smolvlm(tmp_path):
    """The published model, set to cut a picture into 3 tiles and not 9. A tile takes seconds."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    for file in Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"size": {"longest_edge": 1024}}
            (tmp_path / file.name).write_text(json.dumps(settings))
        else:
            (tmp_path / file.name).symlink_to(file)
    return tmp_path


def transformers_tokens(folder, text, pictures):
    """Returns the prompt's ids, and those of the greedy answer."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    inputs = processor(text=text, images=pictures, return_tensors="pt")
    [tokens] = model.generate(**inputs, do_sample=False, max_new_tokens=GREEDY.max_tokens).tolist()
    num_prompt_tokens = inputs["input_ids"].shape[1]
    return tokens[:num_prompt_tokens], tokens[num_prompt_tokens:]


@pytest.mark.slow  # It runs a published tower fifteen times.
def test_smolvlm_gives_the_greedy_tokens_of_transformers(smolvlm):
    ball, box = drawn((400, 200), "ellipse", "red"), drawn((150, 333), "rectangle", "blue")
    form = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"
    one = form.format("<image>Describe the image.")
    two = form.format("<image> and <image>Describe the second image.")
    with LLM(smolvlm, dtype="float32", num_blocks=128) as llm:
        [first] = llm.chat([said("user", ball, "Describe the image.")], GREEDY)
        [second] = llm.generate({"prompt": two, "multi_modal_data": {"image": [ball, box]}}, GREEDY)
        [again] = llm.chat([said("user", ball, "Describe the image.")], GREEDY)

    for result, text, pictures in ((first, one, [ball]), (second, two, [ball, box])):
        found = (result.prompt_token_ids, list(result.outputs[0].token_ids))
        assert found == transformers_tokens(smolvlm, text, pictures)
    assert "red" in first.outputs[0].text
    assert again.outputs[0].token_ids == first.outputs[0].token_ids
    assert again.num_cached_tokens > len(again.prompt_token_ids) - 17
