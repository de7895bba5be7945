import pytest

from support.http_gateway import Engine


@pytest.fixture(scope="session")
def engine(tiny_model):
    engine = Engine(tiny_model, num_blocks=480)  # a little less than the context
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def gateway(engine):
    with engine.gateway() as gateway:
        yield gateway


@pytest.fixture(scope="session")
def client(gateway):
    with gateway.client() as client:
        yield client
