"""The offline API, as vLLM spells it."""

from warmfleet.llm.lora_requests import LoRARequest
from warmfleet.llm.offline import LLM

__all__ = ["LLM", "LoRARequest"]
