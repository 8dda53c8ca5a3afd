import pytest

from support.ftp import FtpServer


@pytest.fixture
def ftp(tmp_path_factory):
    server = FtpServer(tmp_path_factory.mktemp("ftp"))
    yield server
    server.stop()
