import pytest

from warmfleet.checkpoint import open_checkpoint
from warmfleet.frontend.prepare import Preparer


@pytest.fixture(scope="package")
def preparer(real_model):
    return Preparer(open_checkpoint(real_model))
