"""`LLM`: the engine, or a whole fleet, inside a script."""

from warmfleet.llm.llm import LLM

__all__ = ["LLM"]
