"""The warnings that the S3 driver gives about a bucket's configuration."""

import re

import pytest

from support.proxy import override_exchanges
from support.s3 import MINIO, bucket_of
from tierctl.errors import Unreachable
from tierctl.tiers.drivers.s3 import S3Driver, S3Options, lifecycle

EXPIRE = {"Expiration": {"Days": 30}}
FREEZE = {"Transitions": [{"Days": 0, "StorageClass": "GLACIER"}]}
ABORT = {"AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2}}


def add_rule(s3, driver, rule):
    rules = {"Rules": [{"ID": "mine", "Status": "Enabled", "Filter": {"Prefix": "ckpt/"}, **rule}]}
    s3.client.put_bucket_lifecycle_configuration(Bucket=bucket_of(vars(driver)), LifecycleConfiguration=rules)


def warns(driver, words):
    return any(words in warning for warning in driver.inspect())


@pytest.mark.parametrize(
    ("rule", "is_harmful"),
    [
        (EXPIRE, True),
        (EXPIRE | {"Prefix": "ck"}, True),
        (EXPIRE | {"Filter": {"And": {"Prefix": "ckpt/run/", "ObjectSizeGreaterThan": 1 << 30}}}, True),
        (EXPIRE | {"Filter": {"Prefix": "ckpt-old/"}}, False),
        (EXPIRE | {"Prefix": "logs/"}, False),
        (EXPIRE | {"Filter": {"Tag": {"Key": "a", "Value": "b"}}}, False),
        (EXPIRE | {"Status": "Disabled"}, False),
        ({"Expiration": {"ExpiredObjectDeleteMarker": True}}, False),
        (FREEZE, True),
        (FREEZE | {"Filter": {"ObjectSizeGreaterThan": 1 << 30}}, False),
        ({"Transitions": [{"Days": 0, "StorageClass": "GLACIER_IR"}]}, False),
    ],
)
def test_a_rule_is_harmful_only_where_it_can_reach_the_tier(rule, is_harmful):
    assert bool(list(lifecycle.warnings([{"Status": "Enabled", **rule}], "ckpt/"))) == is_harmful


def test_a_rule_that_deletes_checkpoints_is_named(s3, driver):
    add_rule(s3, driver, EXPIRE)
    assert warns(driver, 'rule "mine" deletes files after 30 days')
    assert (s3.keys(vars(driver)), s3.uploads(driver.path)) == ([], [])


def test_versioning_is_warned_of_until_old_versions_expire(s3, driver):
    assert not warns(driver, "versioning")
    on = {"Status": "Enabled"}
    s3.client.put_bucket_versioning(Bucket=bucket_of(vars(driver)), VersioningConfiguration=on)
    assert warns(driver, "versioning")
    add_rule(s3, driver, {"NoncurrentVersionExpiration": {"NoncurrentDays": 1}})
    assert not warns(driver, "versioning")


def test_object_lock_is_warned_of(s3):
    s3.client.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    assert warns(S3Driver("s3://locked/ckpt", S3Options(endpoint_url=s3.endpoint)), "Object Lock")


def test_a_rule_to_abort_uploads_is_asked_for_where_the_store_needs_one(s3, driver):
    if not MINIO:
        assert warns(driver, "AbortIncompleteMultipartUpload")
        add_rule(s3, driver, ABORT)
    assert driver.inspect() == []


@pytest.mark.parametrize("refusal", [(403, "AccessDenied"), (501, "NotImplemented")])
def test_settings_that_cannot_be_read_give_no_warning(driver, proxy, refusal):
    proxy.on_request = override_exchanges(
        lambda e: re.search("lifecycle|versioning|object-lock", e.path), refusal=refusal
    )
    assert driver.inspect() == []


def test_a_lacking_permission_to_abort_is_named(driver, proxy):
    proxy.on_request = override_exchanges(
        lambda exchange: exchange.method == "DELETE", refusal=(403, "AccessDenied")
    )
    assert warns(driver, "s3:AbortMultipartUpload")


def test_a_storage_class_that_the_store_lacks_fails_the_check(s3, proxy):
    if not MINIO:  # moto takes any class for an upload in parts.
        proxy.on_request = override_exchanges(
            lambda e: e.headers.get("x-amz-storage-class") == "glaicer", refusal=(400, "InvalidStorageClass")
        )
    with pytest.raises(Unreachable, match="correct storage_class"):
        s3.driver(proxy, storage_class="glaicer").inspect()
