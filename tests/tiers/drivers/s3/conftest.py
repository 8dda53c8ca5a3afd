import pytest

from support.proxy import Proxy


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def driver(s3, proxy):
    return s3.driver(proxy)
