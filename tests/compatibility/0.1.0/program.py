"""A user's program, written against 0.1.0. It must keep working as it is."""

import asyncio
import json
from urllib.request import Request, urlopen

from warmfleet import (
    LLM,
    AsyncClient,
    Client,
    InvalidRequestError,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)

PROMPT = "A prompt that is longer than two blocks of tokens."
MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=1)


def offline(model):
    with LLM(model, dtype="float", num_gpu_blocks_override=64, swap_space=4, seed=0) as llm:
        [cold], [warm] = (llm.generate([PROMPT], GREEDY, use_tqdm=False) for _ in range(2))
        [chat] = llm.chat(MESSAGES, GREEDY, False)
        choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["only this"]))
        [chosen] = llm.generate(TokensPrompt(prompt_token_ids=[1, 2]), choice, use_tqdm=False)
    return {
        "tokens": warm.outputs[0].token_ids,
        "logprob": round(warm.outputs[0].cumulative_logprob),
        "cached": [cold.num_cached_tokens, warm.cache_report.num_cached_tokens],
        "chat": [chat.prompt, chat.outputs[0].token_ids, chat.outputs[0].finish_reason],
        "chosen": chosen.outputs[0].text,
    }


def over_grpc(address):
    async def chat():
        async with AsyncClient(address, api_key="key") as client:
            return await client.chat(MESSAGES, GREEDY)

    with Client(address, api_key="key", timeout=60) as client:
        chunks = list(client.stream(PROMPT, GREEDY))
        try:
            client.generate(PROMPT, SamplingParams(max_tokens=10**6))
        except InvalidRequestError as error:
            refused = error.field
        return {
            "tokens": [token for chunk in chunks for token in chunk.token_ids],
            "total": chunks[-1].usage.total_tokens,
            "tokenized": client.tokenize("Hi"),
            "fingerprint": client.model_info().fingerprint,
            "chat": asyncio.run(chat())[0].outputs[0].token_ids,
            "refused": refused,
        }


def over_http(url):
    def call(path, body=None, method=None):
        headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        with urlopen(Request(url + path, data, headers, method=method)) as response:
            return response.status, response.read()

    settings = {"model": "small", "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    text = json.loads(call("/v1/completions", settings | {"prompt": PROMPT})[1])
    chat = json.loads(call("/v1/chat/completions", settings | {"messages": MESSAGES})[1])
    _, events = call("/v1/completions", settings | {"prompt": PROMPT, "stream": True})
    return {
        "text": [text["choices"][0]["token_ids"], text["usage"]["total_tokens"]],
        "chat": chat["choices"][0]["message"]["content"],
        "end": events.split()[-1].decode(),
        "models": [card["id"] for card in json.loads(call("/v1/models")[1])["data"]],
        "get": [call(path)[0] for path in ["/v1/models/small", "/health", "/live", "/metrics"]],
        "head": [call(path, method="HEAD")[0] for path in ["/health", "/live"]],
    }


def main(model, address, url):
    return {"offline": offline(model), "grpc": over_grpc(address), "http": over_http(url)}
