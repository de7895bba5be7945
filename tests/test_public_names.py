import subprocess
import sys

import pytest

import warmfleet

PUBLIC = """
    LLM Client AsyncClient
    SamplingParams StructuredOutputsParams GuidedDecodingParams TextPrompt TokensPrompt
    RequestOutput CompletionOutput Chunk Logprob CacheReport
    WarmfleetError ConfigError ModelError StartupError InvalidRequestError AuthenticationError
    OverloadedError UnavailableError DeadlineExceededError GenerationError
"""


def test_the_public_names_are_these_and_each_can_be_imported():
    assert sorted(warmfleet.__all__) == sorted(PUBLIC.split())
    assert all(isinstance(getattr(warmfleet, name), type) for name in warmfleet.__all__)
    with pytest.raises(AttributeError):
        _ = warmfleet.Frontend


def test_importing_loads_nothing_heavy():
    script = """if True:
        import sys
        def loaded(names): return sorted(set(names.split()) & set(sys.modules))
        import warmfleet
        print(loaded("numpy grpc"))
        from warmfleet import AsyncClient, Client, SamplingParams
        print(loaded("torch ray numba transformers tokenizers jinja2 llguidance pydantic"))
        from warmfleet import LLM
        print(loaded("torch ray transformers"))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]"] * 3
