"""A tier outside the regions that `residency` allows is refused before anything is written to it."""

import pytest

import tierctl
from support.proxy import Proxy, override_exchanges
from support.s3 import MINIO
from support.training import filled

pytestmark = pytest.mark.slow


def policy(site, regions, **tiers):
    path = site.policy(**tiers)
    path.write_text(f"residency: {{regions: {regions}}}\n{path.read_text()}")
    return path


def bucket_in(s3, region, **settings):
    tier = s3.tier(**settings)
    name = f"{tier['path'].split('/')[2]}-{region}"
    s3.client.create_bucket(Bucket=name, CreateBucketConfiguration={"LocationConstraint": region})
    return tier | {"path": f"s3://{name}/ckpt"}


def through_fsspec(tier):
    return {"driver": "fsspec", "options": {"endpoint_url": tier.pop("endpoint_url")}, "path": tier["path"]}


@pytest.mark.parametrize(
    ("regions", "tiers", "words"),
    [
        ("[eu-*]", {"lustre": {}}, 'tier "lustre": its region is unknown'),
        (
            "[eu-*, paris]",
            {"lustre": {"region": "us-east-1"}},
            r'run.yaml:\d+: .*region is "us-east-1".*eu-\*, paris',
        ),
        ("eu-west-1", {"nvme": {"region": "us"}}, 'tier "nvme"'),
        ("[]", {"nvme": {}}, "name a region"),
    ],
)
def test_what_the_file_shows_is_refused_when_it_is_loaded(site, regions, tiers, words):
    with pytest.raises(tierctl.PolicyError, match=words):
        tierctl.load_policy(policy(site, regions, **tiers))


def test_a_blank_residency_does_not_allow_everything(site):
    site.policy_file.write_text(f"residency:\n{site.policy(lustre={}).read_text()}")
    assert '"regions" is missing' in site.cli("ls", status=2).stderr


@pytest.mark.moto(reason="a MinIO server has one region")
@pytest.mark.parametrize("driver", [dict, through_fsspec])
def test_a_bucket_is_judged_by_its_real_region(site, s3, driver):
    inside, outside = bucket_in(s3, "eu-west-1"), bucket_in(s3, "us-west-2")
    tiers = {"host": {}, "lustre": {"region": "EU-Paris"}}
    with tierctl.Checkpointer(policy(site, "[eu-*]", **tiers, archive=driver(dict(inside)))) as ckpt:
        ckpt.save(1, filled(1))
    assert s3.keys(inside)

    misdeclared = driver(dict(outside)) | {"region": "eu-west-1"}
    with pytest.raises(tierctl.PolicyError, match=r'"archive".* reports the region "us-west-2"'):
        tierctl.Checkpointer(policy(site, "[eu-*]", **tiers, archive=misdeclared))
    policy(site, "[eu-*]", **tiers, archive=misdeclared | {"promote": "nightly", "training_access": False})
    for command in (
        ["check"],
        ["archive"],
        ["archive", "--dry-run"],
        ["promote", 1, "--to", "archive"],
        ["bench", "--size", "1MB"],
    ):
        assert 'reports the region "us-west-2"' in site.cli(*command, status=1).stderr
    assert not s3.keys(outside) and not s3.uploads(outside["path"])


@pytest.mark.moto(reason="a MinIO server has one region")
def test_a_store_that_was_down_at_the_start_is_asked_before_its_first_byte(site, s3):
    with Proxy(s3.endpoint) as proxy:
        outside = bucket_in(s3, "us-west-2", endpoint_url=proxy.endpoint, timeout="3s")
        proxy.on_request = override_exchanges(refusal=(503, "SlowDown"))
        ckpt = tierctl.Checkpointer(policy(site, "[eu-*]", nvme={}, archive=outside))
        proxy.on_request = lambda exchange: None
        ckpt.save(1, filled(1))
        with pytest.raises(tierctl.SaveFailed, match="us-west-2"):
            ckpt.close()
    assert site.steps("nvme") == [1] and not s3.keys(outside)


def test_a_store_that_does_not_report_its_region_is_refused_whatever_is_declared(site, s3):
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = override_exchanges(
            lambda e: e.method == "HEAD" or "location" in e.path, refusal=(403, "AccessDenied")
        )
        policy(site, "[us-east-1]", archive=s3.tier(endpoint_url=proxy.endpoint, region="us-east-1"))
        assert "needs its store to report a region" in site.cli("check", status=1).stderr


@pytest.mark.skipif(not MINIO, reason="moto gives every bucket a region")
def test_a_store_without_regions_counts_as_declared(site, s3):
    policy(site, "[paris]", archive=s3.tier())
    assert "its region is unknown" in site.cli("check", status=1).stderr
    policy(site, "[paris]", archive=s3.tier(region="paris"))
    site.cli("check")
