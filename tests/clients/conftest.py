import pytest

from shoal.tools.local_server import local_server
from tests.tiny import SMOLLM


@pytest.fixture(scope="package")
def url():
    with local_server({"model": SMOLLM}) as server:
        yield f"{server.url}/v1"
