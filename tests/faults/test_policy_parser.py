"""Whatever a policy holds, it loads or gives a PolicyError, in little time and memory."""

import copy
import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tierctl.errors import PolicyError
from tierctl.policies.config.load import dump_policy, load_policy, parse_policy
from tierctl.policies.config.schema import Policy

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)

WHOLE = """\
run: demo
timezone: Europe/Paris
save: {every: auto, mtbf: 2d, on_signal: [SIGTERM], snapshot: lazy}
residency: {regions: [eu-*]}
tiers:
  - {name: a, driver: memory, path: /dev/shm/a, capacity: 80GB, replicas: 2}
  - {name: b, driver: lustre, path: /b, region: eu-1, stripe_size: 4MiB, every: 5 steps, bandwidth: 2GB/s}
  - name: c
    driver: s3
    path: s3://bucket/c
    endpoint_url: http://127.0.0.1:1
    thaw_days: 7
    price: 23/TB
    keep: &keep {last: 3, within: 1h30m, milestones: {step: 1k}, best: [{metric: loss, mode: min}]}
  - {name: d, driver: fsspec, path: "ftp://127.0.0.1/d", options: {port: 21}, keep: {<<: *keep}}
"""
ONE_TIER = "run: r\ntiers:\n- name: a\n  driver: fsspec\n  path: ftp://127.0.0.1/a\n"
PIECES = [
    *"{}[],:-?#&*!|>'\"%@`$~\\\t\r\n\0\x85\u2028\ufeff ._/09e",
    *(
        "<<: ",
        "*keep",
        "&keep ",
        "!!int ",
        "!!float ",
        "!!bool ",
        "!!binary ",
        "${",
        "${HOME}",
        "$$",
        "---\n",
    ),
    *("\\U99999999", "\\ud800", "0x_", "1:1", ".nan", "1e99", "1e-99", "null", "://", "::", "²", "٣", "GB"),
]
words = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=3) | words
structures = st.recursive(
    scalars | st.dates() | st.timedeltas() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(scalars, inner, max_size=3),
    max_leaves=4,
)


def loads_or_is_refused(load):
    """What loads must also reach the mover, and be readable where it is stored."""
    try:
        policy = load()
    except PolicyError:
        return
    sent = Policy.model_validate_json(json.dumps(policy.as_data()))
    stored = parse_policy(dump_policy(policy).encode(), "policy.yaml")
    assert sent.save == stored.save == policy.save
    assert [t.keep for t in sent.tiers] == [t.keep for t in stored.tiers] == [t.keep for t in policy.tiers]


def places(value, place=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*place, key)
        yield from places(item, (*place, key))


DATA = yaml.safe_load(WHOLE)


def test_the_policy_that_is_damaged_below_is_a_good_one():
    assert len(parse_policy(WHOLE.encode(), "run.yaml").tiers) == len(load_policy(DATA).tiers) == 4


@SEEDED
@given(st.binary(max_size=40) | st.lists(words, max_size=8).map(lambda found: "".join(found).encode()))
@example(b'run: "\\U99999999"')
@example(b"%YAML 1." + b"1" * 5000)
@example(b"\xff\xfe\x00\xd8")
def test_any_bytes(raw):
    loads_or_is_refused(lambda: parse_policy(raw, "run.yaml"))


@SEEDED
@given(st.lists(st.tuples(st.integers(0, len(WHOLE)), st.integers(0, 6), words), min_size=1, max_size=2))
@example([(WHOLE.index("21}"), 2, "0x_")])
@example([(WHOLE.index("21}"), 2, "!!int '['")])
@example([(WHOLE.index("21}"), 2, "!!float ''")])
def test_a_policy_with_slips_of_the_keyboard(slips):
    text = WHOLE
    for at, length, typed in slips:
        text = text[:at] + typed + text[at + length :]
    loads_or_is_refused(lambda: parse_policy(text.encode(), "run.yaml"))


@SEEDED
@given(st.sampled_from([*places(DATA)]), structures)
@example(("tiers", 2, "keep", "within"), 10**400)
@example(("tiers", 3, "options", "port"), object())
@example(("tiers", 1, "path"), b"")
def test_a_dict_with_anything_in_any_place(place, value):
    data = holder = copy.deepcopy(DATA)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    loads_or_is_refused(lambda: load_policy(data))


def test_a_dict_that_holds_itself():
    data = copy.deepcopy(DATA)
    data["tiers"][3]["options"]["again"] = data
    with pytest.raises(PolicyError, match="16 levels"):
        load_policy(data)


def tiers(count):
    return "run: r\ntiers:\n" + "".join(
        f"- {{name: t{n}, driver: local, path: /t{n}}}\n" for n in range(count)
    )


def doubling(first, then):
    return f"x-0: &a0 {first}\n" + "".join(f"x-{n + 1}: &a{n + 1} {then.format(n)}\n" for n in range(60))


HOSTILE = {
    "size": ("#" * (1 << 20) + "\n", "at most 1 MiB"),
    "aliases": (doubling("[a]", "[*a{0}, *a{0}]"), "aliases included"),
    "merges": (doubling("{a: b}", "{{<<: [*a{0}, *a{0}]}}"), "aliases included"),
    "aliased text": (f"{ONE_TIER}  options: [&a '{'$$' * 20_000}', {'*a,' * 2000}]", "at most 1 MiB"),
    "variables": (f"{ONE_TIER}  options:\n    a: {'${LONG}' * 20_000}", "at most 1 MiB"),
    "nesting": ("[" * 1_000_000, "16 levels"),
    "values": ("[" + "a," * 500_000, "20000 keys and values"),
    "tiers": (tiers(65), "at most 64 tiers"),
    "text": (f"{ONE_TIER}  timeout: {'1' * 100_000}!", "at most 4096 characters"),
    "digits": (f"{ONE_TIER}  capacity: {'9' * 4000}", "at most 100 characters"),
    "option": (f"{ONE_TIER}  options: {{a: {'9' * 5000}}}", "no number that can be read"),
    "count": (f"{ONE_TIER}  keep: {{last: 1e99}}", "at most 1e18"),
    "bytes": (f"{ONE_TIER}  capacity: 1e99PB", "at most 1000PB"),
    "duration": (f"{ONE_TIER}  every: 1e-99s", "from a microsecond"),
    "urls": (f"run: [&a '{'://a:/' * 300}{'::a' * 700}', {'*a,' * 200}]", "at most 8 URLs"),
}
CAPPED = """
import os, resource, sys, tierctl
from tierctl.policies.config.load import load_policy

os.environ["LONG"] = "x" * 100_000
resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 8, resource.RLIM_INFINITY))
    try:
        print(load_policy(path).run)
    except tierctl.PolicyError as error:
        print(ascii(str(error)), flush=True)
"""


def test_what_is_over_a_limit_is_refused_under_caps_on_memory_and_time(tmp_path):
    for name, (text, _) in HOSTILE.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "endless").symlink_to("/dev/zero")
    causes = {name: cause for name, (_, cause) in HOSTILE.items()} | {"endless": "at most 1 MiB"}
    command = [sys.executable, "-c", CAPPED, *causes]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    messages = done.stdout.splitlines()
    assert done.returncode == 0, f"{[*causes][len(messages)]}: {done.stderr}"
    for (name, cause), message in zip(causes.items(), messages, strict=True):
        assert cause in message, name


def test_the_limits_leave_room_for_any_real_policy():
    assert len(parse_policy(tiers(64).encode(), "run.yaml").tiers) == 64
    key = "k" * 50_000
    [tier] = parse_policy(f"{ONE_TIER}  options: {{pem: {key}}}".encode(), "run.yaml").tiers
    assert tier.driver_options.options == {"pem": key}
