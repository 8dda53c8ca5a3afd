"""Every built-in driver passes the conformance suite, and broken drivers do not."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from support.ftp import FtpServer
from tierctl.errors import Missing
from tierctl.tiers.conformance import MIB, DriverSuite
from tierctl.tiers.driver import Options
from tierctl.tiers.drivers import driver_names, driver_type
from tierctl.tiers.drivers.posix import PosixDriver, SharedDriver


def make(name, path, **options):
    kind = driver_type(name)
    return kind(str(path), kind.options_type(**options))


def is_built_in_file_system(name):
    kind = driver_type(name)
    return issubclass(kind, PosixDriver) and kind.__module__.startswith("tierctl.")


class TestFileSystems(DriverSuite):
    @pytest.fixture(params=list(filter(is_built_in_file_system, driver_names())))
    def driver(self, request, site):
        return make(request.param, site.root("host" if driver_type(request.param).in_memory else "nvme"))


class TestS3(DriverSuite):
    large = 33 * MIB + 13

    @pytest.fixture
    def driver(self, s3):
        return make("s3", s3.tier()["path"], endpoint_url=s3.endpoint)


@pytest.mark.slow
class TestFsspecOnS3(DriverSuite):
    large = 17 * MIB + 13

    @pytest.fixture
    def driver(self, s3):
        return make("fsspec", s3.tier()["path"], options={"endpoint_url": s3.endpoint})


@pytest.fixture(scope="module")
def ftp(tmp_path_factory):
    server = FtpServer(tmp_path_factory.mktemp("ftp"))
    yield server
    server.stop()


class TestFsspecOnFtp(DriverSuite):
    @pytest.fixture
    def driver(self, ftp):
        return make("fsspec", ftp.url(secrets.token_hex(4)))


class TestFsspecOnFiles(DriverSuite):
    @pytest.fixture
    def driver(self, tmp_path):
        return make("fsspec", f"file://{tmp_path}/tier")


class WritesInPlace(SharedDriver):
    def write(self, name, stream):
        path = Path(self.path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(block.data for block in stream)


class IgnoresTheDeadline(SharedDriver):
    def write(self, name, stream):
        super().write(name, replace(stream, alive=lambda: None))


class DeletesByPattern(SharedDriver):
    def delete(self, name):
        for path in Path(self.path).glob(name):
            path.unlink()


class IgnoresTheOffset(SharedDriver):
    def read(self, name, offset, into):
        return super().read(name, 0, into)


class ReadsNothingForMissing(SharedDriver):
    def read(self, name, offset, into):
        with suppress(Missing):
            return super().read(name, offset, into)
        return 0


class CountsMilliseconds(SharedDriver):
    def modified(self, name):
        return 1000 * super().modified(name)


@pytest.mark.parametrize(
    ("broken", "test", "arguments", "complaint"),
    [
        (WritesInPlace, "a_write_that_fails", [False], "returns 10 bytes instead of 3"),
        (WritesInPlace, "a_file_does_not_appear", [], 'while "file" is being written'),
        (IgnoresTheDeadline, "a_write_that_was_given_up", [False], r"must call stream.alive\(\)"),
        (DeletesByPattern, "a_name_is_only_a_name", [], r'list\("run/a1"\) returns'),
        (IgnoresTheOffset, "any_range", [], "9 bytes from 7 .* wrong bytes"),
        (ReadsNothingForMissing, "an_absent_file", [], "DID NOT RAISE"),
        (CountsMilliseconds, "a_time_of_writing", [], r"modified\(\) returns"),
    ],
)
def test_the_suite_says_what_is_wrong_with_a_broken_driver(tmp_path, broken, test, arguments, complaint):
    [name] = [name for name in dir(DriverSuite) if name.startswith(f"test_{test}")]
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        getattr(DriverSuite(), name)(broken(str(tmp_path / "tier"), Options()), *arguments)
