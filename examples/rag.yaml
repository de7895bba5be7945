# Three models behind one endpoint, for examples/rag.py.
models:
  chat: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
  embed: {model: sentence-transformers/all-MiniLM-L6-v2}
  rerank: {model: cross-encoder/ms-marco-MiniLM-L6-v2}
