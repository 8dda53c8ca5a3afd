"""The command `tierctl check`."""

import typer

from tierctl.engine.operations.check import check_tiers, policy_warnings
from tierctl.policies.config.units import format_size
from tierctl.tiers.util.urls import without_password
from tierctl.tools import changes, options, render


def command(ctx: typer.Context, as_json: options.Json = False) -> None:
    """Validate the policy, and test each tier.

    It writes, reads and deletes a file on each tier, in the way that a job would.

    Examples:
      tierctl check
      tierctl -c policies/llama.yaml check
    """
    run = options.run_of(ctx)
    policy, results = run.policy, check_tiers(run)
    entries, rows = [], []
    for tier, result in zip(policy.tiers, results, strict=True):
        path, free = without_password(tier.path), result.space.free if result.space else None
        settings = {
            "name": tier.name,
            "driver": tier.driver,
            "path": path,
            "home": tier.name == policy.home.name,
        }
        outcome = {"free": free, "ok": not result.error, "error": result.error, "warnings": result.warnings}
        entries.append(settings | outcome)
        room = None if free is None else format_size(free)
        rows.append([tier.name, tier.driver, path, tier.promote, room, "FAILED" if result.error else "ok"])
    if as_json:
        render.as_json({"run": policy.run, "tiers": entries, "warnings": policy_warnings(policy)})
    else:
        render.table(["TIER", "DRIVER", "PATH", "PROMOTE", "FREE", "PROBE"], rows)
        about_tiers = [f'tier "{result.tier}": {text}' for result in results for text in result.warnings]
        for warning in about_tiers + policy_warnings(policy):
            render.warning(warning)
    changes.exit_if_failed([result.error for result in results if result.error])
