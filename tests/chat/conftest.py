import pytest

from support.speakers import Speaker


@pytest.fixture(scope="session")
def speakers(tiny_model, tmp_path_factory):
    """One whose markers are special tokens, and one that spells them out."""
    return [Speaker(tmp_path_factory.mktemp("bytes"), tiny_model, each) for each in (True, False)]


@pytest.fixture(scope="session")
def speaker(speakers):
    return speakers[0]
