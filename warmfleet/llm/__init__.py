"""`LLM`: the engine, or a whole fleet, inside a script."""

from warmfleet.llm.adapters import LoRARequest
from warmfleet.llm.llm import LLM

__all__ = ["LLM", "LoRARequest"]
