import pytest

from support.batches import Job
from support.http_gateway import Engine


@pytest.fixture(scope="session")
def engine(tiny_model):
    engine = Engine(tiny_model, num_blocks=256)
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def gateway(engine):
    with engine.gateway() as gateway:
        yield gateway


@pytest.fixture
def job(tmp_path, gateway):
    """Runs against a gateway that is up already, which saves loading a model."""
    return Job(tmp_path, address=gateway.address)
