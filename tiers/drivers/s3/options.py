"""The options of the S3 driver, and AWS's storage classes."""

import re
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from tierctl.tiers.driver import Options

BILLED_DAYS = {
    "STANDARD": 0,
    "REDUCED_REDUNDANCY": 0,
    "EXPRESS_ONEZONE": 0,
    "INTELLIGENT_TIERING": 0,
    "STANDARD_IA": 30,
    "ONEZONE_IA": 30,
    "GLACIER_IR": 90,
    "GLACIER": 90,
    "DEEP_ARCHIVE": 180,
}
"""AWS's storage classes, each with its minimum storage duration in days."""
FROZEN_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
ThawTier = Literal["standard", "bulk", "expedited"]


class S3Options(Options):
    """The keys that an s3 tier has in the policy."""

    model_config = ConfigDict(hide_input_in_errors=True)

    endpoint_url: str | None = Field(None, description="A store other than AWS, such as https://host:9000.")
    profile: str | None = Field(None, description="A profile in the AWS files, which hold the credentials.")
    storage_class: str | None = Field(None, min_length=1, description="For the data, such as GLACIER.")
    kms_key_id: str | None = Field(None, min_length=1, description="Encrypts new objects with this KMS key.")
    thaw_tier: ThawTier = Field("standard", description="The speed, and so the price, of a thaw.")
    thaw_days: int = Field(7, description="For how many days a thawed copy stays readable.")

    @field_validator("endpoint_url")
    @classmethod
    def _is_a_plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if "@" in url or "?" in url:
            raise ValueError("it must hold no user, password or signature; use the AWS variables or files")
        pieces = urlsplit(url := url.strip())
        if pieces.scheme not in ("http", "https") or not pieces.hostname:
            raise ValueError("it is not a URL; write it like https://host:9000")
        return pieces.geturl()

    @field_validator("storage_class")
    @classmethod
    def _normalize_class(cls, name: str | None) -> str | None:
        """Put an AWS class in upper case. Other names are unchanged, since a store may be case-sensitive."""
        return name.upper() if name and name.upper() in BILLED_DAYS else name

    @field_validator("thaw_tier", mode="before")
    @classmethod
    def _lower_case(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("thaw_days", mode="before")
    @classmethod
    def _parse_days(cls, value: object) -> int:
        match = re.fullmatch(r"([0-9](?:_?[0-9]){0,8})(?:\.0)? *(?:d|days?)?", str(value).strip().lower())
        if not match or not int(match[1]):
            raise ValueError(f'"{value}" is not a whole number of days, from 1 up; write it like 7 or 7d')
        return int(match[1])

    @model_validator(mode="after")
    def _can_thaw(self) -> "S3Options":
        if (self.storage_class, self.thaw_tier) == ("DEEP_ARCHIVE", "expedited"):
            raise ValueError("DEEP_ARCHIVE has no expedited thaw; set thaw_tier to standard or bulk")
        return self

    def for_new_object(self, *, bulk: bool) -> dict[str, str]:
        """The storage class and encryption fields of a request that creates an object."""
        fields = {"StorageClass": self.storage_class} if bulk and self.storage_class else {}
        if self.kms_key_id:
            fields |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self.kms_key_id}
        return fields
