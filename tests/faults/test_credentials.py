"""No credential is in anything that tierctl prints, logs, stores or puts on a command line."""

import itertools
import logging
import os
import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import psutil
import pytest

import tierctl
from support.commands import write_folder
from support.ftp import PASSWORD, FtpServer
from support.proxy import Proxy, override_exchanges
from support.s3 import MINIO, bucket_of
from support.training import filled
from tierctl.engine.storage.locate import open_run

pytestmark = pytest.mark.slow

MARK = "Zq9mark"
"""Part of every secret that a test can choose, so that a fragment of a secret is noticed too."""
READ_ONLY_COMMANDS = [
    ["check"], ["check", "--json"], ["ls"], ["show"], ["show", "--json"], ["status"], ["status", "--json"],
    ["status", "--prometheus", "--to", "run.prom"], ["log", "--json"],
    ["report", "--to", "run.html", "--json"],
]  # fmt: skip


class Watch:
    """Collects all that a user, or another user of the machine, could see, with logging at its most
    verbose.
    """

    def __init__(self, site, caplog, capfd):
        self.site = site
        self.seen = {}
        self._caplog, self._capfd = caplog, capfd
        self._numbers = itertools.count()
        self.secrets = [MARK, PASSWORD, os.environ["AWS_SECRET_ACCESS_KEY"]]
        caplog.set_level(logging.DEBUG, "tierctl")

    def cli(self, *arguments, **options):
        """Run a command with -vv. Returns what it would print without that option."""
        self.last = done = self.site.cli("-vv", *arguments, **options)
        self.seen[next(self._numbers), arguments] = done.stdout + done.stderr
        return done.stdout + re.sub(r"(?m)^tierctl: (debug|info): .*\n", "", done.stderr)

    def raised(self, call):
        with pytest.raises(tierctl.Error) as caught:
            call()
        self.seen[next(self._numbers), "traceback"] = "".join(traceback.format_exception(caught.value))
        return str(caught.value)

    def command_lines(self):
        for process in self.site.processes():
            with suppress(psutil.Error):
                self.seen["process", process.pid] = " ".join(process.cmdline())

    def folder(self, folder):
        for path in folder.rglob("*"):
            self.seen[path] = f"{path} {path.read_bytes() if path.is_file() else ''}"

    def bucket(self, s3, tier):
        for key in s3.keys(tier):
            reply = s3.client.get_object(Bucket=bucket_of(tier), Key=key)
            self.seen[tier["path"], key] = f"{key} {reply['Metadata']} {reply['Body'].read()}"

    def leaks(self):
        """The places where a secret appears, each with the text that leads up to it."""
        self.site.wait_for_processes()
        self.folder(self.site.folder)
        self.folder(self.site.memory)
        self.seen |= {"log": self._caplog.text, "streams": "".join(self._capfd.readouterr())}
        around = re.compile(rf".{{0,80}}(?:{'|'.join(map(re.escape, self.secrets))})", re.I)
        leaking = {
            k: text for k, text in self.seen.items() if any(s.lower() in text.lower() for s in self.secrets)
        }
        return {where: around.search(text)[0] for where, text in leaking.items()}


@pytest.fixture
def watch(site, caplog, capfd, monkeypatch):
    monkeypatch.setenv("VAULT", PASSWORD)
    if not MINIO:  # moto takes any keys.
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            monkeypatch.setenv(name, f"{MARK}-{name[4:].lower()}")
    return Watch(site, caplog, capfd)


@pytest.fixture
def ftp(tmp_path_factory):
    server = FtpServer(tmp_path_factory.mktemp("ftp"))
    yield server
    with suppress(ValueError):  # The test has stopped it.
        server.stop()


def over_ftp(ftp):
    return {
        "in_url": {"driver": "fsspec", "path": ftp.url("a", "${VAULT}")},
        "in_options": {"driver": "fsspec", "path": ftp.url("b", None), "options": {"password": "${VAULT}"}},
    }


def over_s3fs(bucket, endpoint):
    keys = {"key": "${AWS_ACCESS_KEY_ID}", "secret": "${AWS_SECRET_ACCESS_KEY}"}
    return {"driver": "fsspec", "path": bucket["path"], "options": {"endpoint_url": endpoint, **keys}}


def save(site, step=1, meanwhile=lambda ckpt: None):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(filled(0))
        ckpt.save(step, filled(step)).wait(timeout=60)
        meanwhile(ckpt)


def test_a_run_that_works(site, watch, ftp, s3):
    bucket = s3.tier(promote="nightly")
    site.policy(host={}, **over_ftp(ftp), archive=bucket)
    save(site, meanwhile=lambda ckpt: watch.command_lines())
    watch.seen["repr"] = repr(policy := tierctl.load_policy(site.policy_file)) + str(policy)
    for arguments in (
        ["pin", 1, "v1"],
        ["archive", "--json"],
        ["verify", "--json"],
        ["restore", "--from", "in_url", "--to", "back"],
        ["bench", "--size", "1kB", "--tier", "in_url", "--to", "bench.json"],
        ["drill", "--from", "in_url", "--json"],
        *READ_ONLY_COMMANDS,
    ):
        watch.cli(*arguments)
    for url in (ftp.url("a/run"), ftp.url("a/run/policy.yaml")):
        watch.cli("simulate", url, "--bytes", "1GB", "--days", 1, "--report", "plan.html", policy=False)
    watch.cli("archive", ftp.url("a/run"), "--json", "--dry-run", policy=False)
    watch.folder(ftp.root)
    watch.bucket(s3, bucket)

    assert any("tierctl.engine.mover" in text for text in watch.seen.values())
    assert ftp.root / "a/run/policy.yaml" in watch.seen
    assert (bucket["path"], "ckpt/run/policy.yaml") in watch.seen
    assert watch.leaks() == {}


def test_retries_are_logged_without_the_secrets_that_their_errors_quote(site, watch, ftp, s3, caplog):
    """Each failure passes, so its text can appear nowhere but in a DEBUG line."""

    def fail_once(caller, ftp_command, ftp_code, is_s3_request):
        signed = f"http://me:{MARK}@127.0.0.1/a?X-Amz-Signature={MARK}"
        refusal = 503, "SlowDown", f"busy for {caller}: {signed} {os.environ['AWS_SECRET_ACCESS_KEY']}"
        proxy.on_request = override_exchanges(is_s3_request, times=1, refusal=refusal)
        ftp.fault(ftp_command, f"{ftp_code} busy for {caller}: {PASSWORD}")

    def retried(caller, log):
        return set(re.findall(rf"retrying .*?(s3|ftp)://.*busy for {caller}: ", log))

    with Proxy(s3.endpoint) as proxy:
        site.policy(lustre={}, in_url=over_ftp(ftp)["in_url"], archive=s3.tier(endpoint_url=proxy.endpoint))
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.save(1, filled(1)).wait(timeout=60)
            fail_once("the mover", "STOR", 550, lambda sent: sent.puts("safetensors"))
            ckpt.save(2, filled(2)).wait(timeout=60)

        run = open_run(site.policy_file)
        run.list_tiers()
        fail_once("the library", "MLSD", 421, lambda sent: sent.method == "GET")
        assert not run.outages(run.list_tiers())

        fail_once("a command", "STOR", 550, lambda sent: sent.puts("leases"))
        watch.cli("verify")

    assert watch.leaks() == {}
    assert retried("the mover", caplog.text) == retried("the library", caplog.text) == {"s3", "ftp"}
    assert retried("a command", watch.last.stderr) == {"s3", "ftp"}
    assert all(line.startswith("tierctl: ") for line in watch.last.stderr.splitlines())


def test_vv_turns_on_the_debug_output_of_no_other_library(site):
    site.policy(lustre={})
    program = """
        import logging, sys
        from tierctl.tools.cli import main

        sys.argv[1:] = ["-vv", "-c", sys.argv[1], "ls"]
        try:
            main()
        finally:
            names = ["tierctl", "botocore", "urllib3", "fsspec", "s3fs", "paramiko"]
            print("verbose:", *(name for name in names if logging.getLogger(name).isEnabledFor(logging.INFO)))
    """
    assert site.run(program, forked=True).splitlines()[-1] == "verbose: tierctl"


@pytest.mark.parametrize("fault", ["wrong password", "full", "gone"])
def test_a_server_that_fails(site, watch, ftp, monkeypatch, fault):
    site.policy(lustre={}, **over_ftp(ftp))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, filled(1)).wait()
        if fault == "wrong password":
            monkeypatch.setenv("VAULT", f"{MARK} @:%41'{MARK}")
        else:
            ftp.fault("full") if fault == "full" else ftp.stop()
            assert "in_" in watch.raised(lambda: ckpt.save(2, filled(2)).wait(timeout=1))
            watch.raised(lambda: ckpt.close(timeout=0.5))
    watch.cli("import", write_folder(site.folder / "checkpoint-3"), "--settle", 0, "--force")
    debugging = os.environ | {"TIERCTL_DEBUG": "1"}
    shown = watch.cli("check", "--json", status=1, env=debugging)
    assert 'tier "in_url"' in shown and 'tier "in_options"' in shown
    watch.cli("promote", 3, "--to", "in_url", "--json", status=1)
    for arguments in READ_ONLY_COMMANDS[2:]:
        watch.cli(*arguments)
    if fault != "full":
        url = ftp.url("a/run", os.environ["VAULT"])
        watch.cli("archive", url, f"{url}/policy.yaml", policy=False, status=1)
        watch.raised(lambda: tierctl.load(url))
    watch.folder(ftp.root)
    assert watch.leaks() == {}


def test_a_store_that_quotes_the_credentials_in_its_refusal(site, watch, s3):
    quoted = " ".join(os.environ.get(f"AWS_{name}", "") for name in ("SECRET_ACCESS_KEY", "SESSION_TOKEN"))
    with Proxy(s3.endpoint) as proxy:
        site.policy(
            lustre={},
            own=s3.tier(endpoint_url=proxy.endpoint),
            keys_in_options=over_s3fs(s3.tier(), proxy.endpoint),
            keys_around=over_s3fs(s3.tier(), proxy.endpoint) | {"options": {"endpoint_url": proxy.endpoint}},
        )
        watch.cli("import", write_folder(site.folder / "checkpoint-1"), "--settle", 0)
        proxy.on_request = override_exchanges(
            lambda sent: sent.method == "PUT", refusal=(400, "InvalidArgument", f"not {quoted}")
        )
        assert watch.cli("promote", "--json", status=1).count("not ***") >= 3
        watch.cli("log")
    assert watch.leaks() == {}


def test_a_credential_with_a_line_ending(site, watch, s3, monkeypatch):
    site.policy(
        lustre={},
        own=s3.tier(),
        other=over_s3fs(s3.tier(), s3.endpoint) | {"options": {"endpoint_url": s3.endpoint}},
    )
    variables = ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"]
    cases = [{variable: f"{MARK}{MARK}{ending}"} for variable in variables for ending in "\r\n"]
    with ThreadPoolExecutor(len(cases)) as pool:  # Each command spends seconds in the retries of s3fs.
        outputs = pool.map(lambda case: watch.cli("archive", status=1, env=os.environ | case), cases)
        assert all("line ending" in output for output in outputs)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    for case in cases:
        with mock.patch.dict(os.environ, case):
            watch.raised(lambda: tierctl.load(site.policy_file))
    watch.cli("log")
    assert watch.leaks() == {}


def tier(**settings):
    return [{"name": "a", "driver": "fsspec", "path": "ftp://127.0.0.1:1/a", **settings}]


URL = "ftp://me:${VAULT}@127.0.0.1:1/a"


@pytest.mark.parametrize(
    ("tiers", "secret"),
    [
        *((tier(path=URL), f"{MARK}{odd}{MARK}") for odd in ("/", "?", "#", "\n", "[a]", "::", "\udcff")),
        (URL, MARK),
        ([URL], f"{MARK}\\'\"{MARK}"),
        (tier(driver=URL), MARK),
        (tier(name=URL), MARK),
        (tier(path=[URL]), MARK),
        (tier(keep=[{"password": "${VAULT}"}]), MARK),
        (tier(driver="shared", path=URL), MARK),
        (tier(driver="s3", path=URL), f"{MARK}/{MARK}"),
        (tier(driver="s3", path=URL.replace("ftp", "s3")), f"{MARK}/{MARK}"),
        (tier(driver="s3", path="s3://b", endpoint_url=URL.replace("ftp", "http")), MARK),
        (tier(driver="s3", path="s3://b", aws_secret_access_key="${VAULT}"), MARK),
        (tier(path=URL) + tier(name="b", path=URL), MARK),
        (tier(options="password=${VAULT}"), MARK),
        (tier(options={"password": f"a${MARK}"}), MARK),
        (tier(options={"password": f"a${{{MARK}"}), MARK),
        (tier(options={f"password:{MARK}": None}), MARK),
    ],
)
def test_a_policy_that_is_refused(site, watch, monkeypatch, tiers, secret):
    monkeypatch.setenv("VAULT", secret)
    watch.raised(lambda: tierctl.load_policy({"run": "run", "tiers": tiers}))
    assert MARK not in "".join(watch.seen.values())


def test_a_url_where_none_belongs(site, watch):
    site.policy(lustre={})
    url = URL.replace("${VAULT}", MARK)
    watch.raised(lambda: tierctl.Checkpointer(url))
    for arguments in (["import", url], ["restore", "--to", url], ["init", url], ["log", "--tier", url]):
        watch.cli(*arguments, status=2)
    watch.cli("show", url, status=3)
    assert watch.leaks() == {}
