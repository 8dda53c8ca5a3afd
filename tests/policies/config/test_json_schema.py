"""An editor that uses the schema accepts the same policies as the loader."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from tierctl.errors import PolicyError
from tierctl.policies.config.json_schema import json_schema
from tierctl.policies.config.load import parse_policy
from tierctl.tiers.drivers import driver_names, driver_type

ROOT = Path(__file__).resolve().parents[3]
KEPT = ROOT / "configs" / "policy.schema.json"
SCHEMA = json.loads(KEPT.read_text())


def policy(top="", tier="", driver="local", path="/a", run="demo"):
    return f"run: {run}\n{top}\ntiers:\n  - name: a\n    driver: {driver}\n    path: {path}\n    {tier}\n"


def complaints(text, schema=SCHEMA):
    """An editor goes by YAML's own types, except that it has none for dates."""
    data = json.loads(json.dumps(yaml.safe_load(text), default=str))
    return [error.message for error in Draft7Validator(schema).iter_errors(data)]


def test_the_kept_schema_is_up_to_date_for_the_drivers_that_it_names():
    names = SCHEMA["definitions"]["TierPolicy"]["properties"]["driver"]["examples"]
    current = json_schema({name: driver_type(name) for name in names})
    assert json.dumps(current) == json.dumps(SCHEMA), "run: tierctl schema > configs/policy.schema.json"
    Draft7Validator.check_schema(SCHEMA)


def test_the_command_prints_it_with_the_installed_plugins_and_their_keys(site):
    schema = json.loads(site.cli("schema", policy=False).stdout)
    assert schema == json_schema({name: driver_type(name) for name in driver_names()})
    assert not complaints(policy(driver="faulty-local", tier="faults: /f"), schema)
    assert complaints(policy(driver="faulty-local", tier="faults: /f\n    fualts: /f"), schema)


def test_every_key_has_a_description():
    sections = [SCHEMA, *SCHEMA["definitions"].values()]
    keys = [(key, entry) for section in sections for key, entry in section["properties"].items()]
    assert not [key for key, entry in keys if entry is not True and not entry.get("description")]


def test_it_accepts_the_examples():
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*.yaml")]
    assert len(files) >= 4
    assert {file.name: found for file in files if (found := complaints(file.read_text()))} == {}


@pytest.mark.parametrize(
    "text",
    [
        *(policy(run=run) for run in ("2026", "no", "1.10", "2026-01-31", "étude 7", "${JOB:-a}")),
        *(
            policy(tier=f"capacity: {size}")
            for size in ("80 GB", "80GiB", "80gb", "1e9", "10_000", "1.5e+9", "")
        ),
        *(policy(tier=f"timeout: {time}") for time in ("1.5h", "1h30m", "1H30M", "2 Days", "${T:-1h}")),
        *(policy(f"save: {{every: {every}}}") for every in ("500 steps", "2K Steps", "AUTO, mtbf: 2d")),
        *(policy(f"save: {{on_signal: {name}}}") for name in ("SIGTERM", "usr1", "15", "[TERM, SIGUSR1]")),
        *(policy(tier=f"keep: {{last: {count}}}") for count in ("3", "1e3", "10_000", "2.5B", "3.0", "'3'")),
        policy(tier="keep: {best: {metric: 5, mode: MIN}, milestones: {tokens: 10B}}"),
        policy(tier="keep: {best: [{metric: a, mode: max, wait: 6h}]}"),
        policy(tier="bandwidth: 500 MiB/s\n    price: €0.023/GB-month\n    compress: Zstd"),
        policy(tier="training_access: 'Yes'\n    promote: Nightly"),
        policy("x-few: &few {last: 2}", "keep: {<<: *few, daily: 7}"),
        policy("residency: {regions: eu-*}\ntimezone: Europe/Paris", path="'/a b/é [1]/'"),
        policy(driver="S3", path="s3://b/", tier="thaw_days: 7d\n    thaw_tier: Bulk\n    region: eu"),
        policy(driver="lustre", tier="stripe_size: 4MiB\n    stripe_count: -1\n    read_quota: no"),
        policy(driver="fsspec", path="ftp://host/a", tier="options: {port: 21, deep: {tls: true}}"),
        policy(driver="${DRIVER:-local}"),
        policy("weights: model\nsave: {incremental: yes}", "keep: {last: 1}\n    keep_weights: {daily: 7}"),
        policy("weights: [model.encoder, ema, 0]"),
    ],
)
def test_it_accepts_the_forms_that_the_loader_does(text):
    parse_policy(text.encode(), "run.yaml")
    assert complaints(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "run: demo",
        "run: demo\ntiers: []",
        "run: demo\ntiers: {name: a, driver: local, path: /a}",
        "run: demo\ntiers: [{name: a, driver: local}]",
        *(policy(run=run) for run in ("a/b", ".a", "")),
        *map(policy, ("timzone: UTC", "save: {evry: 1h}", "save: {every: 500}", "save: 30m", "residency:")),
        *map(policy, ("weights:", "weights: []", "weights: model, ema", "save: {incremental: }")),
        policy(driver="locl"),
        policy(driver="s3", path="s3://b", tier="thaw_tier: fast"),
        *(
            policy(tier=line)
            for line in (
                "kep: {last: 1}",
                "endpoint_url: http://host",
                "capacity: 80 GBs",
                "capacity: 1,5GB",
                "timeout: 30",
                "every: hourly",
                "bandwidth: fast",
                "price: 23",
                "promote: nighty",
                "training_access: maybe",
                "keep:",
                "keep_weights:",
                "keep: 3",
                "keep: {}",
                "keep: {last: 0}",
                "keep: {last: 2.5}",
                "keep: {last: , daily: 1}",
                "keep: {dayly: 7}",
                "keep: {best: {metric: loss}}",
                "keep: {best: [{metric: loss, mode: lowest}]}",
                "keep: {milestones: {step: often}}",
            )
        ),
    ],
)
def test_it_rejects_typical_mistakes_as_the_loader_does(text):
    with pytest.raises(PolicyError):
        parse_policy(text.encode(), "run.yaml")
    assert complaints(text)
