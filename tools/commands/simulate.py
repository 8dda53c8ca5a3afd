"""The command `tierctl simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.storage.locate import open_run
from tierctl.policies.capacity.goodput import DEFAULT_DAYS
from tierctl.policies.capacity.simulate.simulation import simulate
from tierctl.policies.config.units import parse_duration
from tierctl.tiers.util.urls import without_password
from tierctl.tools import options, output_file, render
from tierctl.tools.report import pages
from tierctl.tools.report.from_simulation import as_page
from tierctl.tools.scenario_options import ScenarioOptions, takes_scenario
from tierctl.tools.simulations import Simulation, caveats, require_feasible, with_interval
from tierctl.tools.views.simulation import as_data, show

_EVERY = "Simulate each of these intervals in place of save.every."
_TIER_MTBF = "The mean time between outages of each shared tier. Default: no outages."


@takes_scenario
def command(
    ctx: typer.Context,
    given: ScenarioOptions,
    policies: Annotated[list[str] | None, typer.Argument(metavar="POLICY", help="Default: -c.")] = None,
    every: Annotated[list[str] | None, typer.Option(metavar="INTERVAL,...", help=_EVERY)] = None,
    tier_mtbf: Annotated[float | None, options.duration("--tier-mtbf", _TIER_MTBF)] = None,
    outage: Annotated[str, typer.Option(metavar="DURATION", help="How long each outage lasts.")] = "1h",
    seed: Annotated[int, options.non_negative("--seed", "The same seed gives the same failures.")] = 0,
    page: Annotated[Path | None, options.file("--report", "Also write an HTML page with charts.")] = None,
    as_json: options.Json = False,
) -> None:
    """Simulate a whole run with failures, to compare policies.

    It uses the real planner, and changes nothing on the tiers.

    Examples:
      tierctl simulate --bytes 100GB --days 2 --mtbf 12h --every 30m,2h
      tierctl simulate policies/*.yaml --bytes 1TB --days 1 --report sim.html
    """
    if page:
        pages.require_replaceable(page)
    paths = policies or [options.policy_path(ctx)]
    runs = [open_run(path) for path in paths]
    scenario = replace(given, days=given.days or DEFAULT_DAYS).scenario(runs)
    failure_model = replace(
        given.failure_model(),
        seed=seed,
        tier_mtbf=tier_mtbf,
        outage=options.parsed("--outage", outage, parse_duration),
    )
    intervals: list[str | None] = [text for texts in every or () for text in texts.split(",")]
    cases = [
        (without_password(path), with_interval(each, run.policy, scenario, knows_steps=bool(given.step_time)))
        for path, run in zip(paths, runs, strict=True)
        for each in intervals or [None]
    ]
    for _, timing in cases:
        require_feasible(timing, failure_model)
    for warning in dict.fromkeys(text for _, timing in cases for text in caveats(timing)):
        render.warning(warning)
    simulations = [Simulation(path, timing, simulate(timing, failure_model)) for path, timing in cases]
    if as_json:
        render.as_json(list(map(as_data, simulations)))
    else:
        show(simulations)
    if page:
        output_file.write(page, as_page(simulations, failure_model))
        render.note(f"wrote {page}")
