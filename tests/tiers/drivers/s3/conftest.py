import pytest


@pytest.fixture
def driver(s3, proxy):
    return s3.driver(proxy)
