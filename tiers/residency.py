"""Keeps a run's bytes within the regions that its policy allows."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from tierctl.errors import Denied
from tierctl.tiers.driver import Driver


class ResidencyViolation(Denied):
    """The tier lies outside the allowed regions, or nobody can tell where."""


def objection(regions: Sequence[str], declared: str | None, real: str | None) -> str | None:
    """Why a tier may not be used, if it may not. `regions` may have wildcards."""
    allowed = ", ".join(regions)
    if declared is None and real is None:
        return f"its region is unknown, and residency allows only {allowed}; say where it lies, with region"
    for region, claim in ((declared, "its region is"), (real, "its store says that it lies in")):
        if region is not None and not any(fnmatchcase(region.lower(), each.lower()) for each in regions):
            return f'{claim} "{region}", and residency allows only {allowed}; use a place there'
    return None


def require_residency(driver: Driver, regions: Sequence[str]) -> None:
    try:
        real = driver.region()
    except Denied as error:
        raise ResidencyViolation(
            f"its store does not say where it lies, which residency needs: {error}"
        ) from error
    if reason := objection(regions, driver.options.region, real):
        raise ResidencyViolation(reason)


def region_in(location: Any) -> str | None:
    """From S3's reply to GetBucketLocation. A blank means us-east-1 at AWS, and elsewhere none at all."""
    is_aws = location["ResponseMetadata"]["HTTPHeaders"].get("server") == "AmazonS3"
    name = location.get("LocationConstraint")
    return "eu-west-1" if name == "EU" else name or ("us-east-1" if is_aws else None)
