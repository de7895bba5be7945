import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import warmfleet

PUBLIC = """
    LLM Client AsyncClient LoRARequest
    SamplingParams StructuredOutputsParams GuidedDecodingParams TextPrompt TokensPrompt
    RequestOutput CompletionOutput Chunk Logprob CacheAdvice CacheReport
    PoolingParams PoolingRequestOutput EmbeddingOutput ScoringOutput
    WarmfleetError ConfigError ModelError StartupError InvalidRequestError AuthenticationError
    OverloadedError UnavailableError DeadlineExceededError GenerationError
"""


def test_the_public_names_are_these_and_each_can_be_imported():
    assert sorted(warmfleet.__all__) == sorted(PUBLIC.split())
    assert all(isinstance(getattr(warmfleet, name), type) for name in warmfleet.__all__)
    with pytest.raises(AttributeError):
        _ = warmfleet.Frontend


def test_no_two_classes_share_a_name():
    root = Path(__file__).parents[1]
    paths = (
        p
        for top in ("warmfleet", "cache", "controller", "workers")
        for p in (root / top).rglob("*.py")
    )
    source = "".join(path.read_text() for path in paths if "_pb2" not in path.name)
    names = Counter(re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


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
