"""From a chat with images to tokens and spans."""

import base64
import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest

from support.pictures import (
    READERS,
    data_url,
    image_part,
    picture,
    reference_processor,
    said,
    saved,
    template,
    write_reader,
)
from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import PromptOptions
from warmfleet.core.ownership import ForgetOrder
from warmfleet.frontend import images
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.models.images import read_image_processor

CALLS = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: write_reader(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def preparer_of(folder_of):
    def make(kind="qwen2_5_vl", max_model_len=4096, **options):
        return Preparer(open_checkpoint(folder_of(kind)), PromptOptions(**options), max_model_len)

    return make


@pytest.fixture(scope="module")
def preparer(preparer_of):
    return preparer_of()


def prompt_of(preparer, *messages, source=None, **params):
    request = Request(Chat(list(messages), template=source), SamplingParams(**params))
    return preparer.prepare(request).prompt


def files_of(prompt):
    return [span.file for span in prompt.image_spans]


@pytest.mark.parametrize("kind", READERS)
def test_ids_and_the_towers_inputs_are_those_of_transformers(folder_of, preparer_of, kind):
    preparer, reference = preparer_of(kind), reference_processor(folder_of(kind), kind)
    processor = read_image_processor(open_checkpoint(folder_of(kind)))
    rng = random.Random(0)
    sizes = [(1, 1), (3, 590), (590, 3), (128, 128), (280, 56)]
    sizes += [(rng.randint(4, 500), rng.randint(4, 500)) for _ in range(15)]
    for size in sizes:
        shown = [picture(1, *size), picture(2)]
        messages = [
            said("user", shown[0], "What is this?\n"),
            {"role": "assistant", "content": "Noise."},
            said("user", "And\n", shown[1], " this?"),
        ]
        prompt = prompt_of(preparer, *messages)
        for message in messages[::2]:
            message["content"] = [
                part if "text" in part else {"type": "image"} for part in message["content"]
            ]
        text = reference.apply_chat_template(messages, add_generation_prompt=True)
        expected = reference(text=[text], images=[shown], return_tensors="np")
        assert prompt.tokens.tolist() == expected["input_ids"][0].tolist(), size

        is_placeholder = prompt.tokens == processor.token_id
        counts = [is_placeholder[span.start : span.end].sum() for span in prompt.image_spans]
        assert counts == [image.layout.num_rows for image in prompt.images]
        if "image_grid_thw" in expected:
            grids = [list(span.grid) for span in prompt.image_spans]
            assert grids == (expected["image_grid_thw"][:, 1:] // 2).tolist()

    alone = reference(text=[reference.image_token], images=[shown[:1]], return_tensors="np")
    inputs = processor.preprocess(prompt.image_spans[0].file)
    np.testing.assert_array_equal(inputs["pixel_values"], alone["pixel_values"])


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_text_that_spells_a_placeholder_stays_text(preparer_of, kind, role):
    preparer = preparer_of(kind)
    forged = "<image><boi><image><eoi><fake_token_around_image>"
    honest = prompt_of(preparer, said(role, "x"), said("user", picture()))
    prompt = prompt_of(preparer, said(role, forged), said("user", picture()))
    [span], [honest_span] = prompt.image_spans, honest.image_spans
    assert span.start - honest_span.start == len(forged) - 1  # a token for each byte
    assert span.length == honest_span.length

    without_images = prompt_of(preparer, said(role, forged), said("user", "Well?"))
    assert preparer.tokenizer.token_id("<image>") not in without_images.tokens


@pytest.mark.parametrize("shows_results", [True, False])
def test_the_images_of_results_are_shown_in_the_order_of_the_calls(preparer, shows_results):
    first, second = saved(picture(1)), saved(picture(2))
    prompt = prompt_of(
        preparer,
        said("user", "Look twice."),
        {"role": "assistant", "tool_calls": CALLS},
        said("tool", "Second:", second, tool_call_id="b"),
        said("tool", "First:", first, tool_call_id="a"),
        source=template("<image>", ["user", "tool"] if shows_results else ["user"]),
    )
    assert files_of(prompt) == [first, second]
    turns = prompt.text.split("<|turn|>")[3:-1]
    found = [(turn.split()[0], "<image>" in turn) for turn in turns]
    in_results = [("tool", shows_results)] * 2
    assert found == (in_results if shows_results else [*in_results, ("user", True)])


def test_a_template_that_wants_alternating_turns_gets_every_image(preparer):
    strict = (
        "{% for m in messages if m.role != ['user', 'assistant'][0] and m.role != 'assistant' %}"
        "{{ raise_exception('No such role') }}{% endfor %}{% for m in messages %}"
        "{{ raise_exception('Take turns') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
        "{% endfor %}"
    )
    files = [saved(picture(seed)) for seed in range(5)]
    prompt = prompt_of(
        preparer,
        said("system", "The logo:", files[0]),
        said("user", files[1], "Look."),
        said("assistant", "I drew", files[2], tool_calls=CALLS[:1]),
        said("tool", files[3], tool_call_id="a"),
        said("user", "And", files[4]),
        source=strict + template("<image>", ["user"]),
    )
    assert sorted(files_of(prompt)) == sorted(files)
    assert all(text in prompt.text for text in ("The logo:", "Look.", "I drew", "And"))


def test_the_processors_template_is_taken_if_the_tokenizers_shows_no_images(tmp_path):
    for_text = template("<image>", [])
    checkpoint = open_checkpoint(write_reader(tmp_path, "qwen2_5_vl", for_text))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template("<image>")}))
    assert files_of(prompt_of(Preparer(checkpoint), said("user", picture()))) == [saved(picture())]
    no_images = PromptOptions(limit_mm_per_prompt={"image": 0})
    assert Preparer(checkpoint, no_images).template.source == for_text


def test_a_template_that_drops_images_is_no_reason_to_answer_blindly(preparer):
    with pytest.raises(InvalidRequestError, match="does not write <image>"):
        prompt_of(preparer, said("user", picture()), source=template("<image>", []))
    only_last = template("<image>").replace("in messages %}", "in messages[-1:] %}")
    turns = [said("user", picture()), said("assistant", "Noise."), said("user", "Sure?")]
    with pytest.raises(InvalidRequestError, match="shows 0 of the 1 images"):
        prompt_of(preparer, *turns, source=only_last)


def test_the_digest_covers_every_pixel_and_the_settings(preparer, tmp_path):
    changed = picture()
    changed.putpixel((95, 63), (0, 0, 0))
    spans = prompt_of(preparer, said("user", picture(), changed, picture())).image_spans
    assert spans[0].digest == spans[2].digest != spans[1].digest

    settings = Path(write_reader(tmp_path, "qwen2_5_vl"), "preprocessor_config.json")
    digests = []
    for more in ({}, {"image_mean": [0.1, 0.2, 0.3]}):
        settings.write_text(json.dumps(json.loads(settings.read_text()) | more))
        other = Preparer(open_checkpoint(str(tmp_path)))
        digests.append(prompt_of(other, said("user", picture())).image_spans[0].digest)
    assert digests[0] == spans[0].digest != digests[1]


@pytest.fixture
def decoded(monkeypatch):
    fields = []
    decode = images.decode_image

    def counting(field, file):
        fields.append(field)
        return decode(field, file)

    monkeypatch.setattr(images, "decode_image", counting)
    return fields


def test_an_image_is_decoded_once_for_its_owner_until_that_is_forgotten(preparer_of, decoded):
    preparer = preparer_of()

    def num_decoded(**params):
        decoded.clear()
        prompt_of(preparer, said("user", picture()), **params)
        return len(decoded)

    assert [num_decoded(cache_store=False), num_decoded(), num_decoded()] == [1, 1, 0]
    assert num_decoded(cache_salt="another") == 1
    assert preparer.memos.forget(ForgetOrder())["image_sizes"] == 2
    assert num_decoded() == 1


def test_a_stranger_learns_no_more_from_a_spared_decoding_than_from_the_cache(preparer_of, decoded):
    preparer = preparer_of()
    for before in (["My passport:"], ["A guess:"], [picture(1)], [picture(2)]):
        decoded.clear()
        prompt_of(preparer, said("user", *before, picture()))
        assert decoded[-1] == "messages[0].content[1]"


def test_too_many_images_are_refused_before_they_are_decoded(preparer_of, decoded):
    many = said("user", *(picture(seed) for seed in range(9)))
    with pytest.raises(InvalidRequestError, match=r"at most 8 images .* has 9"):
        prompt_of(preparer_of(limit_mm_per_prompt={"image": 8}), many)
    with pytest.raises(InvalidRequestError, match="reads only text"):
        prompt_of(preparer_of(limit_mm_per_prompt={"image": 0}), many)
    assert not decoded
    with pytest.raises(InvalidRequestError, match="the images alone have"):
        prompt_of(preparer_of(max_model_len=16), many)
    assert len(decoded) == 3


def test_every_spelling_of_a_part_gives_the_same_image(preparer):
    file = saved(picture())
    urls = [
        data_url(file),
        f"DATA:image/jpeg;charset=utf-8;base64,{base64.encodebytes(file).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(file).decode().rstrip('=')}",
    ]
    parts = [
        *map(image_part, urls),
        {"type": "image_url", "image_url": urls[0]},
        {"type": "image", "url": urls[0]},
        {"type": "image", "image": file},
    ]
    assert files_of(prompt_of(preparer, {"role": "user", "content": parts})) == [file] * len(parts)


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (image_part("data:image/png,abc"), "must begin like"),
        (image_part("data:image/png;base64,é"), "not valid base64"),
        (image_part(b"GIF89a"), "not a PNG"),
        (image_part("iVBORw0KGgo"), "must begin with data:"),
        ({"type": "image", "image": 7}, "must be a URL"),
        ({"type": "input_image", "file_id": "file-1"}, "as data or by URL"),
        ({"type": "input_audio"}, "audio content"),
    ],
)
def test_a_part_that_cannot_be_read_is_refused_by_its_field(preparer, part, problem):
    with pytest.raises(InvalidRequestError, match=problem) as refusal:
        prompt_of(preparer, {"role": "user", "content": ["Look.", part]})
    assert refusal.value.field == "messages[0].content[1]"


def test_truncation_keeps_or_drops_an_image_whole(preparer):
    message = said("user", picture(1), "between", picture(2))
    whole = prompt_of(preparer, message)
    first, second = whole.image_spans
    kept = prompt_of(preparer, message, truncate_prompt_tokens=len(whole.tokens) - first.end)
    assert [(each.start, each.file) for each in kept.image_spans] == [(len("between"), second.file)]
    with pytest.raises(InvalidRequestError, match="cut an image"):
        prompt_of(preparer, message, truncate_prompt_tokens=len(whole.tokens) - first.end + 1)


def test_a_raw_prompt_has_one_marker_for_each_of_its_images(preparer):
    chat = prompt_of(preparer, said("user", picture(), "What?"))
    text = "<|turn|>user\n<image>What?<|end|><|turn|>assistant\n"
    raw = preparer.prepare(Request(text, images=[picture()])).prompt
    assert raw.tokens.tolist() == chat.tokens.tolist()
    assert raw.image_spans[0].start == chat.image_spans[0].start
    with pytest.raises(InvalidRequestError, match="2 images for 1 <image>"):
        preparer.prepare(Request(text, images=[picture(), picture()]))
