"""Has LangChain and LlamaIndex embed, rerank and chat, through one gateway with three models.

Install them in an environment of their own, and give the path of its Python:

    ENV/bin/pip install langchain-openai langchain-cohere llama-index-llms-openai-like \\
        llama-index-embeddings-openai-like llama-index-postprocessor-cohere-rerank
    python benchmarks/rag_clients.py ENV/bin/python

The gateway and the clients run in a network namespace that has only loopback, which takes root.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

QUESTION = "When was the lighthouse built?"
DOCUMENTS = [
    "The ferry to Skarvik leaves from pier 4 every morning.",
    "The museum of Skarvik is closed on Mondays.",
    "The lighthouse of Skarvik was built in 1874.",
    "Sourdough needs flour, water and salt.",
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "LANGSMITH_TRACING": "false", "DO_NOT_TRACK": "1"}


def ask_langchain(url):
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    where = {"base_url": f"{url}/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **where)
    reranker = CohereRerank(model="rerank", top_n=1, base_url=url, cohere_api_key="none")
    chat = ChatOpenAI(model="chat", temperature=0, max_tokens=32, **where)
    store = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings)
    [source] = reranker.compress_documents(store.similarity_search(QUESTION, k=2), QUESTION)
    return source.page_content, chat.invoke(f"{source.page_content}\n\n{QUESTION}").content


def ask_langchain_with_tiktoken(url):
    """By default LangChain sends the ids of OpenAI's tokenizer, which must not be embedded."""
    import llama_index.core
    import openai
    from langchain_openai import OpenAIEmbeddings

    # LlamaIndex ships the vocabulary that tiktoken would download.
    shipped = Path(llama_index.core.__file__).parent / "_static" / "tiktoken_cache"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(shipped)
    embeddings = OpenAIEmbeddings(model="embed", base_url=f"{url}/v1", api_key="none")
    try:
        embeddings.embed_documents(DOCUMENTS)
    except openai.BadRequestError as error:
        return "refused", error.body["message"]
    return "accepted", ""


def ask_llamaindex(url):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike
    from llama_index.postprocessor.cohere_rerank import CohereRerank

    where = {"api_base": f"{url}/v1", "api_key": "none"}
    embeddings = OpenAILikeEmbedding(model_name="embed", **where)
    reranker = CohereRerank(model="rerank", top_n=1, base_url=url, api_key="none")
    chat = OpenAILike(model="chat", is_chat_model=True, temperature=0, max_tokens=32, **where)
    documents = [Document(text=text) for text in DOCUMENTS]
    index = VectorStoreIndex.from_documents(documents, embed_model=embeddings)
    engine = index.as_query_engine(llm=chat, similarity_top_k=2, node_postprocessors=[reranker])
    answer = engine.query(QUESTION)
    [source] = answer.source_nodes
    return source.text, str(answer)


# Each client, with what the two parts of its outcome must hold.
CLIENTS = {
    "LangChain": (ask_langchain, ("1874", "1874")),
    "LangChain, tiktoken's ids": (ask_langchain_with_tiktoken, ("refused", "ctx_length=False")),
    "LlamaIndex": (ask_llamaindex, ("1874", "1874")),
}


def run_clients(python):
    """Returns each client's outcome. They run in a process of that Python."""
    from fleets import Served, eventually

    from support.checkpoints import real_model
    from support.cluster import Host
    from support.pooling import EMBEDDER, RERANKER, downloaded

    folders = {"chat": real_model(), "embed": downloaded(EMBEDDER), "rerank": downloaded(RERANKER)}
    models = {name: {"model": str(folder)} for name, folder in folders.items()}
    with tempfile.TemporaryDirectory() as folder, Host(OFFLINE) as host:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"models": models, "num-blocks": 256}))
        with Served("serve", "--config", config, prefix=host.prefix) as served:

            def has_all_models():
                listed = host.run("curl", "--silent", f"{served.url}/v1/models").stdout
                return len(json.loads(listed)["data"]) == len(models)

            eventually(has_all_models, timeout_s=300)
            return json.loads(host.run(python, __file__, python, "--url", served.url).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that of the environment which has the clients")
    parser.add_argument("--url", help="only run the clients against this gateway, and print JSON")
    arguments = parser.parse_args()
    if arguments.url:
        print(json.dumps({name: ask(arguments.url) for name, (ask, _) in CLIENTS.items()}))
        return
    import reporting

    table = reporting.Table("client", "as expected", "found", "answer")
    all_passed = True
    for name, outcome in run_clients(arguments.python).items():
        passed = all(map(str.__contains__, outcome, CLIENTS[name][1]))
        table.row(name, "yes" if passed else "NO", *(" ".join(part.split()) for part in outcome))
        all_passed &= passed
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
