"""Checks that a tier is in one of the regions that the policy allows."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from tierctl.errors import Denied
from tierctl.tiers.driver import Driver


class ResidencyViolation(Denied):
    """The tier is outside the allowed regions, or its region cannot be determined."""


def residency_problem(regions: Sequence[str], declared: str | None, real: str | None) -> str | None:
    """The reason why a tier must not be used, or None. `regions` may have wildcards.

    `declared` is the region in the policy, and `real` the one that the storage reports.
    """
    allowed = ", ".join(regions)
    if declared is None and real is None:
        return f"its region is unknown, and residency allows only {allowed}; set the tier's region"
    for region, claim in ((declared, "its region is"), (real, "its store reports the region")):
        if region is not None and not any(fnmatchcase(region.lower(), each.lower()) for each in regions):
            return f'{claim} "{region}", and residency allows only {allowed}; use storage there'
    return None


def require_residency(driver: Driver, regions: Sequence[str]) -> None:
    """Ask the storage for its region, and raise ResidencyViolation unless that is allowed."""
    try:
        real = driver.region()
    except Denied as error:
        raise ResidencyViolation(f"residency needs its store to report a region: {error}") from error
    if reason := residency_problem(regions, driver.options.region, real):
        raise ResidencyViolation(reason)


def region_in(location: Any) -> str | None:
    """The region in a reply to S3's GetBucketLocation. Blank means us-east-1 on AWS, and None elsewhere."""
    is_aws = location["ResponseMetadata"]["HTTPHeaders"].get("server") == "AmazonS3"
    name = location.get("LocationConstraint")
    return "eu-west-1" if name == "EU" else name or ("us-east-1" if is_aws else None)
