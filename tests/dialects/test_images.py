"""A gateway whose model reads images, in front of a backend that only listens."""

import base64
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.batches import Job
from support.http_gateway import Site
from support.misses import Writer
from support.pictures import data_url, image_part, picture, said, saved, template, write_reader
from support.scripted import ScriptedBackend, until
from warmfleet import Client, InvalidRequestError, SamplingParams
from warmfleet.controller.store import advice
from warmfleet.frontend import image_urls, images

CHAT, RESPONSES, MESSAGES = PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
FILE = saved(picture(0, 224, 224))
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
IMAGES = {
    CHAT: image_part(FILE),
    RESPONSES: {"type": "input_image", "image_url": data_url(FILE), "detail": "auto"},
    MESSAGES: {"type": "image", "source": SOURCE},
}
QUESTION = {"role": "user", "content": "What is on the screen?"}
ANSWER = "<think>Hm.</think>It is noise, and nothing but noise, from one edge to the other."
# It writes an answer back without its reasoning, so the gateway prepares each next turn.
TEMPLATE = template("<image>").replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    model = write_reader(tmp_path_factory.mktemp("reader"), "qwen2_5_vl", TEMPLATE)
    with contextlib.closing(Site(model, ScriptedBackend())) as site:
        yield site


@pytest.fixture(scope="module")
def gateway(site):
    with site.gateway() as gateway:
        yield gateway


@pytest.fixture
def backend(site, gateway):
    site.backend.answer = lambda _: gateway.frontend.preparer.tokenizer.encode("Noise.", False)
    return site.backend


@pytest.fixture(scope="module")
def http(gateway):
    with httpx.Client(base_url=gateway.url, timeout=60) as http:
        yield http


def post(http, path, *turns, **more):
    body = {"input": turns} if "responses" in path else {"messages": turns, "max_tokens": 99}
    reply = http.post(path, json=body | more)
    assert reply.status_code == 200, reply.text
    return reply.json()


def parts(path):
    return [IMAGES[path], {"type": "input_text" if path == RESPONSES else "text", "text": "Look."}]


def in_question(path):
    return [{"role": "user", "content": parts(path)}]


def in_result(path):
    function = {"name": "look", "arguments": "{}"}
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
        result = {"role": "tool", "tool_call_id": "a", "content": parts(path)}
    elif path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", **function}
        result = {"type": "function_call_output", "call_id": "a", "output": parts(path)}
    else:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
        block = {"type": "tool_result", "tool_use_id": "a", "content": parts(path)}
        result = {"role": "user", "content": [block]}
    return [QUESTION, call, result]


@pytest.mark.parametrize("turns", [in_question, in_result])
def test_every_interface_submits_the_same_image(gateway, backend, http, tmp_path, turns):
    backend.calls.clear()
    for path in PATHS:
        assert "notes" not in post(http, path, *turns(path))
    with Client(gateway.address) as client:
        client.chat(turns(CHAT), SamplingParams(max_tokens=99))
        messages = turns(CHAT)
        messages[-1]["content"][0] = {"type": "image", "image": FILE}
        client.chat(messages, SamplingParams(max_tokens=99))
    line = {"url": CHAT, "body": {"messages": turns(CHAT)}}
    Job(tmp_path, address=gateway.address).write([line]).run()

    submissions = [call.submission for call in backend.calls]
    assert [[image.file for image in each.images] for each in submissions] == [[FILE]] * 6
    assert len({(each.prompt.tobytes(), each.hashes.tobytes()) for each in submissions}) == 1


def test_tokens_are_counted_with_the_images(backend, http):
    usage = post(http, CHAT, *in_question(CHAT))["usage"]
    counted = [
        http.post("/tokenize", json={"messages": in_question(CHAT)}).json()["count"],
        post(http, f"{RESPONSES}/input_tokens", *in_question(RESPONSES))["input_tokens"],
        post(http, f"{MESSAGES}/count_tokens", *in_question(MESSAGES))["input_tokens"],
    ]
    assert counted == [usage["prompt_tokens"]] * 3 and usage["prompt_tokens"] > 64


def test_a_stored_response_keeps_its_image(backend, http):
    first = post(http, RESPONSES, *in_result(RESPONSES))
    before = backend.calls[-1].submission
    post(http, RESPONSES, QUESTION, previous_response_id=first["id"])
    after = backend.calls[-1].submission
    assert after.images == before.images and after.images[0].file == FILE
    assert (after.hashes[: len(before.hashes)] == before.hashes).all()


def test_images_that_differ_in_one_pixel_share_no_block_from_their_first_token_on(backend, http):
    changed = picture(0, 224, 224)
    changed.putpixel((223, 223), (1, 2, 3))
    for image in (FILE, changed):
        post(http, CHAT, said("user", "A text of more than one block, and then:", image, "Well?"))
    one, other = (call.submission for call in backend.calls[-2:])
    assert one.prompt.tolist() == other.prompt.tolist()
    is_shared = (one.hashes == other.hashes).all(axis=1).tolist()
    num_before = one.images[0].start // 16
    assert num_before and is_shared == [True] * num_before + [False] * (len(is_shared) - num_before)


def test_advice_names_a_changed_image_only_ahead_of_known_text(backend, http, monkeypatch):
    monkeypatch.setattr(advice, "WAIT_S", 30)
    rules = Writer(random.Random(0)).text(2, 2)

    def second_advice(salt, message_with):
        for seed in (1, 2):
            message = message_with(picture(seed, 224, 224))
            reply = post(http, CHAT, said("system", "Be brief."), message, cache_salt=salt)
        return reply.get("cache_advice")

    found = second_advice("a", lambda image: said("user", image, rules))
    assert found["where"] == "messages[1]" and "has an image that changes" in found["message"]
    assert found["lost_tokens"] == pytest.approx(len(rules), abs=48)
    assert second_advice("b", lambda image: said("user", rules, image)) is None

    for hour in (8, 9):
        message = said("user", FILE, f"{'Look. ' * 20}It is {hour} now. {rules * 2}")
        found = post(http, CHAT, message, cache_salt="c").get("cache_advice")
    assert "image" not in found["message"] and found["char_offset"] == pytest.approx(126, abs=32)


def test_a_next_turn_is_prepared_with_its_images(site, gateway, backend, http):
    backend.idle_calls.clear()
    backend.answer = lambda _: gateway.frontend.preparer.tokenizer.encode(ANSWER, False)
    post(http, CHAT, *in_question(CHAT))
    site.call(until(lambda: backend.idle_calls))
    prepared = backend.idle_calls[0].submission
    post(http, CHAT, *in_question(CHAT), {"role": "assistant", "content": ANSWER}, QUESTION)
    turn = backend.calls[-1].submission
    assert prepared.images == turn.images
    assert (turn.hashes[: len(prepared.hashes)] == prepared.hashes).all()


@pytest.mark.parametrize(
    ("module", "name", "num_threads", "image", "other"),
    [
        (images, "decode_image", 4, picture(9), "A text too long for the event loop. " * 99),
        (image_urls, "fetch_files", 16, "http://127.0.0.1/slow.png", picture(10)),
    ],
    ids=["text beside decoding", "images beside downloads"],
)
def test_slow_images_hold_up_no_other_kind_of_request(
    backend, http, monkeypatch, module, name, num_threads, image, other
):
    entered, may_go_on = threading.Semaphore(0), threading.Event()

    def held(*arguments):
        entered.release()
        may_go_on.wait(30)
        raise InvalidRequestError("image", "was held.")

    monkeypatch.setattr(module, name, held)
    body = {"messages": [{"role": "user", "content": [image_part(image)]}]}
    with ThreadPoolExecutor(num_threads + 1) as threads:
        slow = [threads.submit(http.post, CHAT, json=body) for _ in range(num_threads + 1)]
        assert all(entered.acquire(timeout=30) for _ in range(num_threads))
        post(http, CHAT, said("user", other))
        assert not any(each.done() for each in slow)
        may_go_on.set()
    assert {each.result().status_code for each in slow} == {400}
