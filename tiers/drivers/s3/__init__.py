"""The driver for S3 and the stores that speak its protocol."""

from tierctl.tiers.drivers.s3.driver import S3Driver
from tierctl.tiers.drivers.s3.options import S3Options

__all__ = ["S3Driver", "S3Options"]
