import pytest

from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint


@pytest.fixture(scope="package")
def preparer(real_model):
    return Preparer(open_checkpoint(real_model))
