"""Answers a question from documents: embed them, rerank the nearest, and chat about the best.

Start `warmfleet serve --config examples/rag.yaml`, `pip install openai`, then run:
python examples/rag.py [URL]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("WARMFLEET_API_KEY", "any"))
documents = [
    "The ferry to Skarvik leaves from pier 4 every morning.",
    "The museum of Skarvik is closed on Mondays.",
    "The lighthouse of Skarvik was built in 1874.",
    "The lighthouse of Skarvik is painted red and white.",
    "Sourdough needs flour, water and salt.",
]
question = "When was the lighthouse built?"


def embed(texts):
    return [entry.embedding for entry in client.embeddings.create(model="embed", input=texts).data]


# The vectors have length 1, so their product is their cosine.
[wanted] = embed([question])
cosines = [sum(a * b for a, b in zip(wanted, vector, strict=True)) for vector in embed(documents)]
nearest = [text for _, text in sorted(zip(cosines, documents, strict=True), reverse=True)[:3]]

# A reranker reads the question together with each document, which is slower and more exact.
body = {"model": "rerank", "query": question, "documents": nearest, "top_n": 1}
[best] = client.post("/rerank", body=body, cast_to=object)["results"]
source = best["document"]["text"]

messages = [{"role": "user", "content": f"{source}\n\n{question}"}]
reply = client.chat.completions.create(
    model="chat", messages=messages, temperature=0, max_tokens=32
)
print(f"{reply.choices[0].message.content}\n[from: {source}]")
