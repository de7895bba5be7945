"""Embeddings and scores are the same over HTTP, gRPC and batch files, and refuse the same input."""

import contextlib

import httpx
import numpy as np
import pytest

from support.batches import Job
from support.http_gateway import Engine
from support.pooling import HIDDEN, texts, write_encoder, write_qwen3
from warmfleet import AsyncClient, Client, InvalidRequestError, PoolingParams

TEXTS = texts(5)
LONG = "river " * 200


@contextlib.contextmanager
def served(folder, **options):
    engine = Engine(str(folder), num_blocks=256)
    with contextlib.closing(engine), engine.gateway(**options) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    write_encoder(folder)
    with served(folder) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    write_encoder(folder, "BertForSequenceClassification")
    with served(folder) as gateway:
        yield gateway


def post(gateway, path, key=None, **body):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.post(gateway.url + path, json=body, headers=headers, trust_env=False)


def vectors(gateway, inputs, **body):
    reply = post(gateway, "/v1/embeddings", input=inputs, **body)
    assert reply.status_code == 200, reply.text
    return [entry["embedding"] for entry in reply.json()["data"]]


async def test_every_interface_gives_the_same_vectors(embedder):
    expected = vectors(embedder, TEXTS)
    assert np.allclose(np.linalg.norm(expected, axis=1), 1) and len(expected[0]) == HIDDEN
    assert len(set(map(tuple, expected))) == len(TEXTS)

    reply = embedder.client().embeddings.create(model="tiny", input=TEXTS)  # It asks for base64.
    assert [entry.embedding for entry in reply.data] == expected
    with Client(embedder.address) as client:
        results = client.embed(TEXTS)
    assert [result.outputs.embedding for result in results] == expected
    async with AsyncClient(embedder.address) as client:
        [first] = await client.embed(TEXTS[0])
        assert first.outputs.embedding == expected[0] and await client.embed([]) == []

    token_ids = [result.prompt_token_ids for result in results]
    assert reply.usage.prompt_tokens == sum(map(len, token_ids))
    assert vectors(embedder, token_ids) == expected
    assert vectors(embedder, token_ids[0]) == vectors(embedder, TEXTS[0]) == expected[:1]
    assert vectors(embedder, token_ids[0][1:-1], add_special_tokens=True) == expected[:1]


def test_dimensions_keeps_the_first_values_and_normalises_them(embedder):
    [whole] = vectors(embedder, TEXTS[0])
    [short] = vectors(embedder, TEXTS[0], dimensions=7)
    assert np.allclose(short, whole[:7] / np.linalg.norm(whole[:7]), atol=1e-6)


def test_a_text_that_is_too_long_is_refused_with_its_index_unless_it_may_be_cut(embedder):
    num_run = len(embedder.records)
    error = post(embedder, "/v1/embeddings", input=["a", "b", LONG]).json()["error"]
    assert (error["param"], error["code"]) == ("input[2]", "context_length_exceeded")
    assert "130 tokens, but this input has 202" in error["message"]
    with Client(embedder.address) as client, pytest.raises(InvalidRequestError) as refusal:
        client.embed(["a", LONG])
    assert refusal.value.field == "inputs[1]"
    assert len(embedder.records) == num_run

    assert vectors(embedder, LONG, truncate_prompt_tokens=-1) == vectors(embedder, "river " * 128)
    assert vectors(embedder, "a b c " * 10**5, truncate=True) == vectors(
        embedder, "a b c " * 42 + "a b"
    )
    assert vectors(embedder, "a b c", truncate_prompt_tokens=4) == vectors(embedder, "a b")


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "a string or a list"),
        ({"input": []}, "input", "must not be empty"),
        ({"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ({"input": ["a", {"text": "b"}]}, "input[1]", "a string, or a list of token ids"),
        ({"input": ["a", None]}, "input[1]", "a string, or a list of token ids"),
        ({"input": [[101, 10**6, 102]]}, "input[0]", "does not have"),
        ({"input": [[9906, 99917]]}, "input[0]", "check_embedding_ctx_length=False"),
        ({"input": "a", "dimensions": HIDDEN + 1}, "dimensions", f"from 1 to {HIDDEN}"),
        ({"input": "a", "dimensions": 0}, "dimensions", "from 1"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "float, base64"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "input[0]", "2 have to stay"),
        ({"input": "a", "instruction": LONG, "truncate": True}, "input[0]", "202 have to stay"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name", "prompts (none)"),
        ({"input": "a", "cache_salt": 5}, "cache_salt", "string"),
        ({"input": "a", "stream": True}, "stream", "not implemented"),
        ({"input": "a", "dimension": 3}, "dimension", "no such parameter"),
    ],
)
def test_a_wrong_body_is_refused_by_its_field(embedder, body, param, words):
    reply = post(embedder, "/v1/embeddings", **body)
    assert reply.status_code == 400
    assert reply.json()["error"]["param"] == param and words in reply.json()["error"]["message"]


def test_a_model_refuses_what_it_cannot_do(embedder, reranker, tiny_model):
    def refusal(gateway, path, **body):
        reply = post(gateway, path, **body)
        assert reply.status_code == 400
        return reply.json()["error"]["message"]

    chat = [{"role": "user", "content": "Hi"}]
    assert "generates no text" in refusal(embedder, "/v1/chat/completions", messages=chat)
    assert "generates no text" in refusal(reranker, "/v1/completions", prompt="Hi")
    assert "is no reranker" in refusal(embedder, "/rerank", query="a", documents=["b"])
    assert "gives no embeddings" in refusal(reranker, "/v1/embeddings", input="a")
    with served(tiny_model) as generator:
        assert "--runner pooling" in refusal(generator, "/v1/embeddings", input="a")


def test_reranking_sorts_the_scores_that_every_interface_gives(reranker):
    with Client(reranker.address) as client:
        scores = [result.outputs.score for result in client.score("salt", TEXTS)]
        [_, paired] = client.score(["ink", "salt"], TEXTS[:2])
        [cut] = client.score("salt", "a b c d", PoolingParams(max_tokens_per_doc=2))
        assert cut.outputs == client.score("salt", "a b")[0].outputs
    assert paired.outputs.score == scores[1] and len(set(scores)) == len(TEXTS)
    for body in ({"queries": "salt", "documents": TEXTS}, {"text_1": ["salt"], "text_2": TEXTS}):
        assert [each["score"] for each in post(reranker, "/score", **body).json()["data"]] == scores

    ranked = [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(scores)[::-1].tolist()
    ]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert post(reranker, path, query="salt", documents=TEXTS).json()["results"] == ranked
    objects = [{"text": text} for text in TEXTS]
    reply = post(
        reranker, "/rerank", query="salt", documents=objects, top_n=2, return_documents=False
    )
    assert [{**entry, "document": 0} for entry in reply.json()["results"]] == [
        {**entry, "document": 0} for entry in ranked[:2]
    ]
    assert "document" not in reply.json()["results"][0]

    for body, param in (({"documents": ["a", LONG]}, "documents[1]"), ({"query": 1}, "query")):
        body = {"query": "salt", "documents": ["a"]} | body
        assert post(reranker, "/rerank", **body).json()["error"]["param"] == param
    uneven = post(reranker, "/score", queries=["a", "b"], documents=TEXTS)
    assert uneven.json()["error"]["param"] == "queries"


def test_keys_and_salts_keep_a_querys_blocks_apart(tmp_path):
    write_qwen3(tmp_path, "Qwen3ForSequenceClassification")
    with served(tmp_path, api_key=["first", "second"]) as gateway:

        def num_cached(key, **body):
            reply = post(gateway, "/rerank", key, query="salt", documents=["ink"], **body)
            return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert post(gateway, "/rerank", query="salt", documents=["ink"]).status_code == 401
        assert num_cached("first", cache_store=False) == num_cached("first") == 0
        assert num_cached("first") >= 48
        assert num_cached("second") == num_cached("first", cache_salt="own") == 0


def test_a_batch_file_gives_the_replies_of_the_routes(embedder, reranker, tmp_path):
    embedding = {"url": "/v1/embeddings", "body": {"input": TEXTS, "dimensions": 8}}
    too_long = {"url": "/v1/embeddings", "body": {"input": ["a", LONG]}}
    for where in ({"model": embedder.engine.model}, {"address": embedder.address}):
        good, bad = Job(tmp_path, **where).write([embedding, too_long]).run(overwrite=True)
        found = [entry["embedding"] for entry in good["response"]["body"]["data"]]
        assert found == vectors(embedder, TEXTS, dimensions=8)
        assert bad["error"]["param"] == "input[1]"

    body = {"query": "salt", "documents": TEXTS, "top_n": 3}
    job = Job(tmp_path, address=reranker.address).write([{"url": "/v1/rerank", "body": body}])
    [record] = job.run(overwrite=True)
    assert (
        record["response"]["body"]["results"] == post(reranker, "/rerank", **body).json()["results"]
    )
