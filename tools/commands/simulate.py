"""tierctl simulate"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tierctl.engine.storage.locate import open_run
from tierctl.policies.capacity.simulate.play import Hazards, simulate
from tierctl.policies.config.units import parse_duration, parse_pause
from tierctl.tiers.util.urls import without_password
from tierctl.tools import options, output, render, scenarios
from tierctl.tools.report import pages
from tierctl.tools.report.of_simulation import as_page
from tierctl.tools.trials import Trial, doubts, require_playable, saving_every
from tierctl.tools.views.simulation import as_data, show


@scenarios.takes_scenario
def command(
    context: typer.Context,
    asked: scenarios.Asked,
    policies: Annotated[
        list[str] | None, typer.Argument(metavar="[POLICY...]", help="To compare. Default: that of -c.")
    ] = None,
    every: Annotated[
        list[str] | None, typer.Option(metavar="INTERVAL,...", help="Try each in place of save.every.")
    ] = None,
    restart: Annotated[str, typer.Option(metavar="DURATION", help="From a failure to the restore.")] = "5m",
    node_failures: Annotated[
        str, typer.Option(metavar="SHARE", help="Of the failures, those that lose a node's tiers.")
    ] = "30%",
    tier_mtbf: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Between outages of each shared tier. Default: none."),
    ] = None,
    outage: Annotated[str, typer.Option(metavar="DURATION", help="How long each lasts.")] = "1h",
    seed: Annotated[int, options.whole("--seed", least=0, help="The same seed gives the same failures.")] = 0,
    page: Annotated[Path | None, options.file("--report", "Also write an HTML page with charts.")] = None,
    as_json: options.Json = False,
) -> None:
    """Play policies through the real planner for a whole run, with failures. No tier is touched."""
    if page:
        pages.require_replaceable(page)
    paths = policies or [options.policy_path(context)]
    runs = [open_run(path) for path in paths]
    scenario = replace(asked, days="30" if asked.days is None else asked.days).scenario(runs)
    hazards = Hazards(
        seed=seed,
        node_share=options.parsed("--node-failures", node_failures, scenarios.parse_share),
        restart=options.parsed("--restart", restart, parse_pause),
        tier_mtbf=options.if_given("--tier-mtbf", tier_mtbf, parse_duration),
        outage=options.duration("--outage", outage),
    )
    intervals: list[str | None] = [text for texts in every or () for text in texts.split(",")]
    cases = [
        (without_password(path), saving_every(each, run.policy, scenario, knows_steps=bool(asked.step_time)))
        for path, run in zip(paths, runs, strict=True)
        for each in intervals or [None]
    ]
    for _, timing in cases:
        require_playable(timing, hazards)
    for warning in dict.fromkeys(text for _, timing in cases for text in doubts(timing)):
        render.warning(warning)
    trials = [Trial(path, timing, simulate(timing, hazards)) for path, timing in cases]
    if as_json:
        render.as_json(list(map(as_data, trials)))
    else:
        show(trials)
    if page:
        output.write_whole(page, as_page(trials, hazards))
        render.note(f"wrote {page}")
