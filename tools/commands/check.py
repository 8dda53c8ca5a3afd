"""tierctl check"""

import typer

from tierctl.engine.operations.check import advice, probe
from tierctl.policies.config.units import format_size
from tierctl.tiers.util.urls import without_password
from tierctl.tools import changes, options, render


def command(context: typer.Context, as_json: options.Json = False) -> None:
    """Validate the policy, and write, read and delete a test file on each tier."""
    run = options.run_of(context)
    policy, probes = run.policy, probe(run)
    tiers = [
        {
            "name": tier.name,
            "driver": tier.driver,
            "path": without_password(tier.path),
            "home": tier.name == policy.home.name,
            "free": found.space.free if found.space else None,
            "ok": found.error is None,
            "error": found.error,
            "warnings": found.warnings,
        }
        for tier, found in zip(policy.tiers, probes, strict=True)
    ]
    if as_json:
        render.as_json({"run": policy.run, "tiers": tiers, "warnings": advice(policy)})
    else:
        rows = (
            [
                t.name,
                t.driver,
                without_password(t.path),
                t.promote,
                p.space and format_size(p.space.free),
                "FAILED" if p.error else "ok",
            ]
            for t, p in zip(policy.tiers, probes, strict=True)
        )
        render.table(["TIER", "DRIVER", "PATH", "PROMOTE", "FREE", "PROBE"], rows)
        for warning in [*(f'tier "{p.tier}": {w}' for p in probes for w in p.warnings), *advice(policy)]:
            render.warning(warning)
    changes.exit_for([found.error for found in probes if found.error])
