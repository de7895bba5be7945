"""Has LangChain and LlamaIndex index documents and answer from them, through one gateway.

Install them in a folder of their own, and name it:

    pip install --target DIR langchain-openai llama-index-core \\
        llama-index-llms-openai-like llama-index-embeddings-openai-like
    python benchmarks/rag_clients.py DIR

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


def ask_langchain(base_url):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    where = {"base_url": base_url, "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **where)
    [source] = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).similarity_search(
        QUESTION, k=1
    )
    chat = ChatOpenAI(model="chat", temperature=0, max_tokens=32, **where)
    return source.page_content, chat.invoke(f"{source.page_content}\n\n{QUESTION}").content


def ask_langchain_with_tiktoken(base_url):
    """By default LangChain sends the ids of OpenAI's tokenizer, which must not be embedded."""
    import llama_index.core
    import openai
    from langchain_openai import OpenAIEmbeddings

    # LlamaIndex ships the vocabulary that tiktoken would download.
    shipped = Path(llama_index.core.__file__).parent / "_static" / "tiktoken_cache"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(shipped)
    try:
        OpenAIEmbeddings(model="embed", base_url=base_url, api_key="none").embed_documents(
            DOCUMENTS
        )
    except openai.BadRequestError as error:
        return "refused", error.body["message"]
    return "accepted", ""


def ask_llamaindex(base_url):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.llms.openai_like import OpenAILike

    where = {"api_base": base_url, "api_key": "none"}
    embeddings = OpenAILikeEmbedding(model_name="embed", **where)
    chat = OpenAILike(model="chat", is_chat_model=True, temperature=0, max_tokens=32, **where)
    documents = [Document(text=text) for text in DOCUMENTS]
    index = VectorStoreIndex.from_documents(documents, embed_model=embeddings)
    answer = index.as_query_engine(llm=chat, similarity_top_k=1).query(QUESTION)
    return answer.source_nodes[0].text, str(answer)


# Each client, with what the two parts of its outcome must hold.
CLIENTS = {
    "LangChain": (ask_langchain, ("1874", "1874")),
    "LangChain, tiktoken's ids": (ask_langchain_with_tiktoken, ("refused", "ctx_length=False")),
    "LlamaIndex": (ask_llamaindex, ("1874", "1874")),
}


def run_clients(site):
    """Returns each client's outcome. They run in a process that imports from `site`."""
    from fleets import Served

    from support.checkpoints import real_model
    from support.cluster import Host
    from support.pooling import EMBEDDER, downloaded

    models = {"chat": {"model": real_model()}, "embed": {"model": downloaded(EMBEDDER)}}
    with tempfile.TemporaryDirectory() as folder, Host(OFFLINE) as host:
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"models": models, "num-blocks": 256}))
        with Served("serve", "--config", config, prefix=host.prefix) as served:
            command = [sys.executable, __file__, site, "--url", f"{served.url}/v1"]
            return json.loads(host.run("env", f"PYTHONPATH={site}", *command).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", help="the folder that the clients are installed in")
    parser.add_argument("--url", help="only run the clients against this gateway, and print JSON")
    arguments = parser.parse_args()
    if arguments.url:
        print(json.dumps({name: ask(arguments.url) for name, (ask, _) in CLIENTS.items()}))
        return
    import reporting

    table = reporting.Table("client", "as expected", "found", "answer")
    all_passed = True
    for name, outcome in run_clients(arguments.site).items():
        passed = all(map(str.__contains__, outcome, CLIENTS[name][1]))
        table.row(name, "yes" if passed else "NO", *(" ".join(part.split()) for part in outcome))
        all_passed &= passed
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
