"""A small save to S3 takes few requests, and the mover still notices what others do to the bucket."""

import pytest

import tierctl
from support.proxy import override_exchanges
from support.s3 import bucket_of
from support.training import filled
from support.waiting import wait_for
from tierctl.engine.mover.compaction import compact
from tierctl.engine.mover.executor import Executor
from tierctl.engine.storage.locate import open_run
from tierctl.errors import NewerFormat
from tierctl.policies.planning.actions import Delete
from tierctl.policies.planning.tasks import Postponed
from tierctl.tiers.format import document
from tierctl.tiers.format.marks import Pin, Start
from tierctl.tiers.layout import Generation

LAST = {"keep": {"last": 3}}


@pytest.fixture
def bucket(s3, proxy):
    return s3.tier(endpoint_url=proxy.endpoint, **LAST)


def key_of(s3, bucket, step, name):
    [key] = (key for key in s3.keys(bucket) if f"/step-{step:08d}-" in key and key.endswith(name))
    return key


def put(s3, bucket, key, content):
    s3.client.put_object(Bucket=bucket_of(bucket), Key=key, Body=content)


def steps_in(s3, bucket):
    return sorted(int(key.split("-")[1]) for key in s3.keys(bucket) if key.endswith("/manifest.json"))


def save(ckpt, steps):
    for step in steps:
        ckpt.save(step, filled(step))
        ckpt.wait()


def expect_few_requests(site, proxy):
    """Checks that three saves, which follow four others, take at most 20 requests each on average."""

    def has_recorded_all():
        requests = [e for e in proxy.seen if e.method != "GET"]
        return requests[-1].puts("/journal/")

    found = []
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
        for step in range(1, 8):
            before = len(proxy.seen)
            save(ckpt, [step])
            wait_for(has_recorded_all, "the journal to be written")
            found.append([f"{e.method} {e.path}" for e in proxy.seen[before:]])
    assert sum(map(len, found[4:])) <= 3 * 20, "\n".join(max(found[4:], key=len))


@pytest.mark.slow
@pytest.mark.parametrize(
    "higher", [{"host": {}}, pytest.param({"host": {}, "nvme": LAST}, marks=pytest.mark.long), {}], ids=len
)
def test_a_small_save_takes_at_most_20_requests(site, s3, proxy, bucket, higher):
    site.policy(**higher, archive=bucket)
    expect_few_requests(site, proxy)
    assert steps_in(s3, bucket) == [5, 6, 7] and not any("/leases/" in key for key in s3.keys(bucket))


@pytest.mark.long
def test_what_a_bulk_deletion_leaves_is_reported_and_swept_later(site, s3, proxy, bucket):
    def refuse(exchange):
        if "?delete" in exchange.path:
            body = b"<DeleteResult><Error><Key>any</Key><Code>AccessDenied</Code></Error></DeleteResult>"
            exchange.answer = 200, {}, body
        elif exchange.method == "DELETE" and exchange.path.endswith(".safetensors"):
            exchange.refusal = 403, "AccessDenied"

    with tierctl.Checkpointer(site.policy(host={}, archive=bucket | {"keep": {"last": 1}})) as ckpt:
        save(ckpt, [1])
        proxy.on_request = refuse
        with pytest.raises(tierctl.SaveFailed, match="could not be deleted"):
            save(ckpt, [2])
        assert steps_in(s3, bucket) == [2] and key_of(s3, bucket, 1, ".safetensors")
        proxy.on_request = lambda exchange: None
        save(ckpt, [3])
    assert sum("/step-" in key for key in s3.keys(bucket)) == 3


@pytest.mark.long
def test_more_marks_and_journal_pages_than_one_listing_has_add_no_request(site, s3, proxy, bucket):
    for job in range(1, 1002):
        start = Start(generation=Generation(job, "0000000a"), line=(), by="job")
        put(s3, bucket, f"ckpt/run/marks/{start.name}", document.encode(start))
        put(s3, bucket, f"ckpt/run/journal/20200101T000000-{job:08x}.json", b"")
    run = open_run(site.policy(archive=bucket | {"endpoint_url": s3.endpoint}))
    compact(run, run.list_tiers(), leads=True)  # As each job's mover does.
    site.policy(host={}, archive=bucket)
    expect_few_requests(site, proxy)


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["start-after=", pytest.param("?delete", marks=pytest.mark.long)])
def test_a_store_that_refuses_a_kind_of_request_is_asked_only_once(site, s3, proxy, bucket, refused):
    proxy.on_request = override_exchanges(lambda e: refused in e.path, refusal=(501, "NotImplemented"))
    with tierctl.Checkpointer(site.policy(host={}, archive=bucket)) as ckpt:
        save(ckpt, range(1, 5))
        proxy.seen.clear()
        save(ckpt, [5])
    assert not any(refused in exchange.path for exchange in proxy.seen)
    assert steps_in(s3, bucket) == [3, 4, 5] and sum("/step-" in key for key in s3.keys(bucket)) == 9


class TestWithKnownManifests:
    """A process has listed the bucket often enough to read no manifest, and has planned a deletion."""

    @pytest.fixture(autouse=True)
    def planned(self, site, s3, proxy, bucket):
        with tierctl.Checkpointer(site.policy(nvme=LAST, archive=bucket)) as ckpt:
            save(ckpt, [1, 2])
        self.run = open_run(site.policy_file)
        for _ in range(3):
            proxy.seen.clear()
            self.inventory = self.run.list_tiers()
        assert len(proxy.seen) == 1
        self.old, self.new = sorted(self.inventory["archive"].copies)
        self.other = open_run(site.policy_file).home

    def delete_old(self):
        deletion = Delete(self.old, "archive", "a test", relies_on=(("archive", self.new),))
        Executor(self.run).perform(deletion, self.inventory)

    def test_a_replaced_manifest_is_noticed(self, s3, bucket):
        put(s3, bucket, key_of(s3, bucket, 2, "manifest.json"), b"{}")
        with pytest.raises(Postponed, match="is gone"):
            self.delete_old()
        assert list(self.run.listing("archive").unreadable) == [self.new]

    def test_a_short_file_is_repaired_before_the_deletion(self, site, s3, bucket):
        put(s3, bucket, key_of(s3, bucket, 2, ".safetensors"), b"short")
        self.delete_old()
        assert steps_in(s3, bucket) == [2]
        site.cli("verify")

    def test_a_new_pin_and_other_leases_stop_the_deletion(self, s3, bucket):
        with self.other.leased(self.old, "read"), pytest.raises(Postponed, match="in use"):
            self.delete_old()
        with self.other.leased(self.new, "delete"), pytest.raises(Postponed, match="is being deleted"):
            self.delete_old()
        self.other.add_mark(pin := Pin(checkpoint=self.old, label="v1"))
        with pytest.raises(Postponed, match="new marks"):
            self.delete_old()
        assert pin.name in self.run.listing("archive").marks and steps_in(s3, bucket) == [1, 2]

    def test_a_record_of_a_newer_format_stops_the_deletion(self, s3, bucket):
        put(s3, bucket, key_of(s3, bucket, 1, "part-00000.json"), b'{"crc32c":"00000000","format":99,"x":1}')
        with pytest.raises(NewerFormat):
            self.delete_old()
        assert steps_in(s3, bucket) == [1, 2]
