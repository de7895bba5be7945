"""The one request model, validation and generation path behind gRPC, HTTP, `LLM` and batch."""
