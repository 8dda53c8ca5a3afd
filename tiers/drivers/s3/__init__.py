"""The driver for S3 and S3-compatible stores."""

from tierctl.tiers.drivers.s3.driver import S3Driver
from tierctl.tiers.drivers.s3.options import S3Options

__all__ = ["S3Driver", "S3Options"]
