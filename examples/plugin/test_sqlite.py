import pytest
from tierctl_sqlite import SqliteDriver, SqliteOptions

from tierctl.tiers.conformance import DriverSuite


class TestSqlite(DriverSuite):
    @pytest.fixture
    def driver(self, tmp_path):
        return SqliteDriver(str(tmp_path / "tier.db"), SqliteOptions())
