"""A policy file means what it says, or the error gives the file, the line and the fix."""

import textwrap

import pytest

from tierctl.errors import PolicyError
from tierctl.policies.config.load import dump_policy, load_policy
from tierctl.policies.config.schema import Best, Keep, Policy
from tierctl.policies.config.units import Interval

ONE_TIER = """\
run: demo
tiers:
  - name: disk
    driver: local
    path: /data/ckpt
"""

FULL = """\
run: llama-70b
timezone: Europe/Paris
save: {every: 500 steps, timeout: 1h30m}
tiers:
  - {name: host, driver: memory, path: /dev/shm/tierctl, capacity: 80 GB}
  - {name: nvme, driver: local, path: /local/ckpt, keep: {last: 2}, bandwidth: 2GB/s}
  - name: lustre
    driver: shared
    path: /lustre/ckpt
    every: 1h
    keep:
      within: 2d
      milestones: {tokens: 10B}
      best:
        - {metric: val_loss, mode: min, count: 2, wait: 6h}
        - {metric: accuracy, mode: max}
  - name: archive
    driver: s3
    path: s3://bucket/ckpt/
    region: eu-west-3
    promote: nightly
    training_access: no
    keep: {hourly: 1, daily: 76, weekly: 3, monthly: 4}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(textwrap.dedent(text).encode(encoding))
        return load_policy(tmp_path / "run.yaml")

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message, from the line number on."""

    def refusal(*arguments):
        with pytest.raises(PolicyError) as caught:
            load(*arguments)
        assert str(caught.value).startswith(f"{tmp_path}/run.yaml:")
        return str(caught.value).removeprefix(f"{tmp_path}/run.yaml:")

    return refusal


def test_every_setting_arrives_in_its_unit(load):
    policy = load(FULL)
    host, nvme, lustre, archive = policy.tiers
    assert (policy.run, policy.timezone) == ("llama-70b", "Europe/Paris")
    assert (policy.save.every, policy.save.timeout) == (Interval(steps=500), 5400)
    assert (host.capacity, nvme.bandwidth, lustre.every) == (80 * 10**9, 2 * 10**9, Interval(seconds=3600))
    assert (lustre.keep.within, lustre.keep.milestones) == (172800, {"tokens": 10**10})
    assert lustre.keep.best == (
        Best(metric="val_loss", mode="min", count=2, wait=21600),
        Best(metric="accuracy", mode="max", count=1),
    )
    assert (archive.path, archive.driver_options.region) == ("s3://bucket/ckpt", "eu-west-3")
    assert (archive.promote, archive.training_access) == ("nightly", False)


def test_no_keep_means_the_last_one_in_memory_and_everything_elsewhere(load):
    assert load(FULL).tier("host").rules == Keep(last=1)
    assert load(ONE_TIER).tier("disk").rules is None


def test_home_is_the_first_shared_tier_that_training_reaches_or_else_its_last(load):
    assert load(FULL).home.name == "lustre"
    assert (
        load(FULL.replace("driver: shared", "driver: local").replace("lustre\n", "hdd\n")).home.name == "hdd"
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FULL, "utf-8-sig"),
        (FULL, "utf-16"),
        (FULL.replace("\n", "\r\n"), "utf-8-sig"),
        (FULL.replace(" ", "\xa0"), "utf-8"),
        (f"---\n{FULL}...\n", "utf-8"),
        (FULL.replace("nightly", "Nightly").replace("s3\n", "S3\n"), "utf-8"),
        (FULL.replace(": ", ":\t").replace(", ", ",\t").replace("\n", "\t# so\n\t\n"), "utf-8"),
        ("x-few: &few {last: 2}\n" + FULL.replace("{last: 2}", "*few"), "utf-8"),
    ],
    ids=["bom", "utf-16", "crlf", "no-break spaces", "document markers", "capitals", "tabs", "anchor apart"],
)
def test_the_way_a_file_was_saved_or_typed_makes_no_difference(load, text, encoding):
    assert load(text, encoding) == load(FULL)


def test_no_break_spaces_are_kept_within_quotes_and_blocks_and_are_spaces_elsewhere(load):
    text = """
        run: demo
        tiers:
          - {name: disk, driver: local, path: "/a_b", every: "500_steps"}  # "
          - name: vault
            driver: fsspec
            path: sftp://host/ckpt
            options:
              password: '_a_b_'
              key: |- # text
                a_b
              user: it's me
    """
    disk, vault = load(textwrap.dedent(text).replace(" ", "\xa0").replace("_", "\xa0")).tiers
    assert (disk.path, disk.every) == ("/a\xa0b", Interval(steps=500))
    assert vault.driver_options.options == {"password": "\xa0a\xa0b\xa0", "key": "a\xa0b", "user": "it's me"}


def test_anchors_and_merges_share_settings(load):
    policy = load("""
        run: demo
        tiers:
          - &disk {name: a, driver: local, path: /a, keep: &few {last: 2}}
          - {<<: *disk, name: b, path: /b}
          - {name: c, driver: shared, path: /c, keep: {<<: *few, daily: 7}}
    """)
    assert [(tier.path, tier.keep) for tier in policy.tiers] == [
        ("/a", Keep(last=2)),
        ("/b", Keep(last=2)),
        ("/c", Keep(last=2, daily=7)),
    ]


@pytest.mark.parametrize("name", ["2026", "no", "010", "1e5", "1.10", "2026-01-31", "12:30", "étude 7"])
def test_a_name_is_text_whatever_it_looks_like(load, name):
    policy = load(ONE_TIER.replace("demo", name))
    assert policy.run == name
    assert load(dump_policy(policy)).run == name


def test_both_spellings_of_an_accent_name_one_run(load):
    assert load(ONE_TIER.replace("demo", "e\u0301tude")).run == "\xe9tude"


@pytest.mark.parametrize("name", ["../other", "a/b", ".hidden", "-rf", "a*", '""', '"a\\nb"', "x" * 201])
def test_a_name_that_could_steer_a_path_is_refused(refusal, name):
    message = refusal(ONE_TIER.replace("demo", name))
    assert message.startswith("1: run: ") and "cannot be a name" in message


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${SCRATCH}/ckpt", "/scratch/me/ckpt"),
        ("${SCRATCH:-/tmp}/ckpt", "/scratch/me/ckpt"),
        ("${UNSET:-/tmp}/ckpt", "/tmp/ckpt"),
        ("/a/$${SCRATCH}/$$HOME", "/a/${SCRATCH}/$HOME"),
        ("!ENV ${SCRATCH}/ckpt", "/scratch/me/ckpt"),
        ("~/ckpt", "/home/me/ckpt"),
        ("ckpt", "HERE/ckpt"),
        ("./a//../ckpt/", "HERE/ckpt"),
        ("/ckpt  # or ${UNSET}", "/ckpt"),
    ],
)
def test_a_path_expands_and_is_relative_to_the_file(load, monkeypatch, tmp_path, written, meant):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.delenv("UNSET", raising=False)
    policy = load(ONE_TIER.replace("/data/ckpt", written))
    assert policy.tiers[0].path == meant.replace("HERE", str(tmp_path))


def test_a_variable_can_stand_for_a_number_but_cannot_add_keys(load, refusal, monkeypatch):
    text = ONE_TIER + '    keep: {last: "${N}"}\n'
    monkeypatch.setenv("N", "4")
    assert load(text).tiers[0].keep == Keep(last=4)
    monkeypatch.setenv("N", "4, daily: 2")
    assert "not a whole number" in refusal(text)


@pytest.mark.parametrize("value", [None, ""])
def test_an_unset_or_empty_variable_is_an_error(refusal, monkeypatch, value):
    monkeypatch.delenv("SCRATCH", raising=False)
    if value is not None:
        monkeypatch.setenv("SCRATCH", value)
    assert refusal(ONE_TIER.replace("/data", "${SCRATCH}")) == (
        "5: tiers[0].path: the variable SCRATCH is not set; export it, or write ${SCRATCH:-default}"
    )


@pytest.mark.parametrize(
    ("addition", "line", "fix"),
    [
        ("timzone: UTC", 6, 'unknown key "timzone"; did you mean "timezone"?'),
        ("    kep: {last: 1}", 6, 'did you mean "keep"?'),
        ("    keep:\n      last: 1\n      dayly: 2", 8, 'did you mean "daily"?'),
        ("    keep: {last:3}", 6, "space after the colon"),
        ("    profile: eu", 6, 'unknown key "profile"'),
        ("run: other", 6, '"run" is already given on line 1; remove one'),
        ("    keep:\n      last: 9\n      last: 1", 8, "already given on line 7"),
        ("    keep: 3", 6, "like {last: 3}"),
        ("    keep: !include keep.yaml", 6, "no tags"),
        ("    every: 0", 6, "is not an interval"),
        ("timezone: local", 6, "like Europe/Paris"),
        ("    keep:\n      daily: 3\n      last:", 8, '"last" has no value'),
        ("    keep:\n      best:\n        metric: loss\n        mode: mini", 9, 'did you mean "min"?'),
        ("    keep:\n      best: {metric: loss}", 7, '"mode" is missing'),
        ("    keep: {within: 6M}", 6, "minutes or months"),
        ("    every: 500", 6, 'write "500 steps"'),
        ("    capacity: lots", 6, "like 80GB"),
        ("    promote: nighty", 6, 'did you mean "nightly"?'),
        ("    training_access: false", 6, "add promote: nightly"),
        ("    training_access: false\n    promote: manual", 2, "at least one tier that it can reach"),
        ("timezone: Europe/Pari", 6, 'did you mean "Europe/Paris"?'),
        ("timezone: localtime", 6, "not a time zone"),
        ("  - {name: b, driver: locl, path: /b}", 6, 'did you mean "local"?'),
        ("  - {name: b, driver: ｌｏｃａｌ, path: /b}", 6, 'did you mean "local"?'),
        ("  - {name: b, driver: , path: /b}", 6, "has no value; use one of"),
        ("  - {name: b, driver: local}", 6, '"path" is missing'),
        ("  - {name: b, driver: local, path: s3://b}", 6, "needs driver s3"),
        ("  - {name: b, driver: s3, path: /b}", 6, "like s3://bucket/prefix"),
        ("  - {name: b, driver: local, path: $SCRATCH/b}", 6, "write ${SCRATCH} for the variable"),
        ("  - {name: b, driver: local, path: ${SCRATCH}/b}", 6, "put quotes around"),
        ('  - {name: b, driver: local, path: "${SCRATCH/b"}', 6, "is not a variable"),
        ("  - {name: disk, driver: local, path: /b}", 6, "rename one"),
        ("  - {name: b, driver: shared, path: /data/x/../ckpt/}", 6, "give each its own folder"),
        ("  - {name: b, driver: memory, path: /dev/shm/b}", 6, "fastest first"),
        ("\tkeep: {last: 1}", 6, "use spaces, not tabs"),
        ("    keep: {last: 1,000}", 6, "a comma ends a value"),
        ("    keep: *few", 6, "has no anchor"),
        ("  - {name: b, driver: local, path: /b[1]/c}", 6, "put quotes around a path"),
        ("  - {name: b, driver: local, path: [b]}", 6, "put quotes around text"),
        ("  - {name: b, driver: local, path: “/b c”}", 6, "use a plain"),
        ("  - {name: b, driver: local, path: ~no-such-user/b}", 6, "no such home folder"),
        ("  - {name: b, driver: local, path: ~}", 6, "unless they are in quotes"),
        ("  - {name: null, driver: local, path: /b}", 6, "unless they are in quotes"),
        ("---\nrun: other", 6, "one document"),
        ("# \x1b", 6, "remove the character '\\x1b'"),
        ("```", 6, "remove the lines with ```"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_mistake_is_reported_with_its_line_and_the_fix(refusal, addition, line, fix, newline):
    message = refusal(f"{ONE_TIER}{addition}\n".replace("\n", newline))
    assert message.startswith(f"{line}: ") and fix in message and "\n" not in message


def test_quotes_are_advised_only_where_text_is_expected(refusal):
    assert refusal(f"{ONE_TIER}    keep: {{milestones: [1000]}}\n").endswith("but found a list")


def test_mistakes_in_several_tiers_are_reported_together(refusal):
    message = refusal(FULL.replace("80 GB", "80 GBs").replace("daily: 76", "daily: all"))
    assert message.startswith("5: tiers[0].capacity") and "run.yaml:23: tiers[3].keep.daily" in message


@pytest.mark.parametrize(
    "keep",
    [
        "",
        "{}",
        "{last: 0}",
        "{last: }",
        "{daily: -1}",
        "{within: 0s}",
        "{best: []}",
        "{best: {metric: loss, mode: min, count: 0}}",
        "{milestones: {}}",
        "{milestones: {step: 0}}",
    ],
)
def test_a_keep_that_could_only_keep_nothing_is_refused(refusal, keep):
    assert refusal(f"{ONE_TIER}    keep: {keep}\n").startswith("6: tiers[0].keep")


def test_two_tiers_that_a_link_makes_one_folder_are_refused(refusal, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    text = ONE_TIER.replace("/data/ckpt", "real") + "  - {name: b, driver: shared, path: link}\n"
    assert refusal(text).startswith('6: tiers[1].path: tiers "disk" and "b" are both at')


def test_two_servers_may_each_have_a_bucket_of_one_name(load, refusal):
    text = """
        run: demo
        tiers:
          - {name: a, driver: s3, path: s3://ckpt, endpoint_url: "https://a.example"}
          - {name: b, driver: s3, path: s3://ckpt, endpoint_url: "https://b.example"}
    """
    assert len(load(text).tiers) == 2
    assert "both at s3://ckpt" in refusal(text.replace("b.example", "a.example"))


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("", "utf-8", 'needs the keys "run" and "tiers"'),
        ("- a\n- b\n", "utf-8", 'needs the keys "run" and "tiers"'),
        ("run: demo\ntiers: []\n", "utf-8", "at least one tier"),
        (ONE_TIER + "# caf\xe9\n", "latin-1", "6: not UTF-8"),
        ("run: &self [*self]\n", "utf-8", "levels"),
        ("\0\1\2", "utf-8", "not valid YAML"),
        ("#" * (2 << 20), "utf-8", "is this the right file?"),
    ],
    ids=["empty", "list", "no tiers", "latin-1", "self-reference", "binary", "huge"],
)
def test_a_file_that_is_no_policy_is_refused_with_the_cause(refusal, text, encoding, cause):
    assert cause in refusal(text, encoding)


def test_a_missing_file_points_to_init(tmp_path):
    with pytest.raises(PolicyError, match=r"absent\.yaml: No such file.*tierctl init"):
        load_policy(tmp_path / "absent.yaml")


def test_a_dict_is_relative_to_the_working_folder_and_its_errors_name_the_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tier = {"name": "disk", "driver": "local", "path": "ckpt"}
    policy = load_policy({"run": 2026, "tiers": [tier]})
    assert (policy.run, policy.tiers[0].path) == ("2026", str(tmp_path / "ckpt"))
    with pytest.raises(PolicyError, match=r"^policy: tiers\[0\]\.keep\.lst: unknown key"):
        load_policy({"run": "demo", "tiers": [tier | {"keep": {"lst": 1}}]})


@pytest.mark.parametrize(
    "text", [FULL, ONE_TIER.replace("/data/ckpt", "a$$b/$${C}")], ids=["full", "dollars"]
)
def test_a_dumped_policy_loads_as_the_same_policy_from_anywhere(load, tmp_path, text):
    policy = load(text)
    elsewhere = tmp_path / "elsewhere" / "policy.yaml"
    elsewhere.parent.mkdir()
    elsewhere.write_text(dump_policy(policy))
    assert load_policy(elsewhere) == policy
    assert Policy.model_validate(policy.as_data()) == policy


def test_a_dumped_policy_holds_no_password(load):
    dumped = dump_policy(load("run: r\ntiers:\n- {name: a, driver: fsspec, path: 'ftp://me:pw@host/ckpt'}"))
    assert "path: ftp://me@host/ckpt" in dumped


@pytest.mark.parametrize(
    "url", ["https://SEKRET@host/a", "webdav://SEKRET:@host/a", "https://host/a?X-Amz-Signature=SEKRET"]
)
def test_a_dumped_policy_holds_no_token(load, url):
    dumped = dump_policy(load(f"run: r\ntiers:\n- {{name: a, driver: fsspec, path: '{url}'}}"))
    assert load(dumped).tiers[0].path.partition("://")[2] == "host/a"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *(
            (f"weights: {value}", "weights: list keys of the state, as in [model, ema]")
            for value in ("", "[]", "model, ema", "[model.*]", "[' model']", "[model.]", "{daily: 3}")
        ),
        ("save: {incremental: }", "expected true or false, but found nothing"),
        ("save: {incremantal: true}", 'did you mean "incremental"'),
        ("incremental: true", 'it belongs under "save"'),
        ("keep_weights: {daily: 3}", "it belongs in a tier"),
        ("    keep_weights:", "keep_weights: without a rule, it would keep nothing"),
        ("    keep_weights: {dayly: 3}", 'did you mean "daily"'),
        ("    keep_weights: {daily: 3}", "could not resume from weights alone"),
    ],
)
def test_mistakes_in_the_keys_for_storing_less(refusal, line, words):
    message = refusal(f"{ONE_TIER}{line}\n")
    assert message.startswith("6: ") and words in message


def test_the_stored_policy_has_the_keys_for_storing_less(load):
    keys = "    keep: {last: 1}\n    keep_weights: {daily: 3}\nweights: [net, ema]\nsave: {incremental: on}\n"
    stored = load(dump_policy(load(ONE_TIER + keys)))
    assert stored.save.incremental and stored.weights == ("net", "ema")
    assert stored.tier("disk").keep_weights == Keep(daily=3)
