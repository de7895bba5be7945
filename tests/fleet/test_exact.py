"""With a real model in bfloat16, a busy fleet gives the bits of one request at a time."""

import contextlib

import httpx
import pytest

from support.served import Served, eventually
from warmfleet import LLM, Client, SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.ray]

SYSTEM = "You are a patient guide to the rivers, mountains and old towns of the world. " * 18
TOPICS = ["the Nile", "the Alps", "Kyoto", "Lake Baikal", "Cusco", "the Danube", "Fez", "Oslo"]
CHATS = [
    [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Tell me about {topic}."}]
    for topic in TOPICS
]
NUM_TOKENS = 24
PARAMS = [
    SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=3, **settings)
    for settings in [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}] * 4
]


def bits_of(results):
    return [(list(each.outputs[0].token_ids), each.outputs[0].logprobs) for each in results]


def stats_of(client, worker_id):
    return client.status().workers[worker_id].stats


@contextlib.contextmanager
def busy_decoder(client, num_streams=8):
    """Keeps streams running on the decode worker, since a prompt is split only to spare some."""
    endless = SamplingParams(max_tokens=400, ignore_eos=True)
    with contextlib.ExitStack() as stack:
        for number in range(num_streams):
            next(stack.enter_context(contextlib.closing(client.stream(str(number), endless))))
        eventually(lambda: stats_of(client, 1).num_running == num_streams)
        yield


def test_cold_warm_and_scored_answers_equal_those_of_one_worker(real_model):
    with LLM(real_model, dtype="bfloat16", num_blocks=64, speculation="off") as llm:
        alone = [llm.chat(chat, params)[0] for chat, params in zip(CHATS, PARAMS, strict=True)]

    flags = ["--dtype", "bfloat16", "--block-size", 32, "--num-blocks", 192]
    flags += ["--workers", 2, "--prefill-workers", 1, "--max-num-batched-tokens", 150]
    with Served("serve", real_model, *flags) as served, Client(served.address) as client:
        with busy_decoder(client):
            cold = client.chat(CHATS, PARAMS)
        warm = client.chat(CHATS, PARAMS)
        assert bits_of(cold) == bits_of(warm) == bits_of(alone)
        eventually(lambda: stats_of(client, 1).pulled_blocks >= 8)  # from the prefill worker
        assert all(each.num_cached_tokens > 256 for each in warm)

        answer = alone[1].outputs[0]
        prompt = {"prompt_token_ids": [*alone[1].prompt_token_ids, *answer.token_ids]}
        (scored,) = client.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=3))
        assert scored.prompt_logprobs[-NUM_TOKENS:] == answer.logprobs

        assert client.status().exact
        asked = {"prompt": "Hi", "max_tokens": 1}
        body = httpx.post(f"{served.url}/v1/completions", json=asked, timeout=60).json()
        assert body["system_fingerprint"] == alone[0].system_fingerprint
