"""The options from which `size` and `simulate` make their scenario."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from tierctl.engine.operations.save_stats import pacing
from tierctl.engine.storage.journal import read_journal
from tierctl.engine.storage.run import Run
from tierctl.errors import NotFound, Unreachable, UsageError
from tierctl.policies.capacity.scenario import BYTES_PER_PARAMETER, DAY, Scenario, Speed
from tierctl.policies.config.fields import suggest
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import parse_count, parse_duration, parse_number, parse_rate, parse_size
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers.format.marks import Start
from tierctl.tools import options
from tierctl.tools.bench_files import measured_speeds
from tierctl.tools.options import if_given

T = TypeVar("T")


def _option(metavar: str, help: str, *names: str) -> object:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


@dataclass(frozen=True)
class Asked:
    """As typed. Each field is an option of the commands that `takes_scenario` decorates."""

    params: Annotated[str | None, _option("N", "The model's parameters, such as 500B.")] = None
    bytes_per_param: Annotated[str | None, _option("N", "With --params; such as 14.")] = None
    optimizer: Annotated[
        str | None, _option("NAME", f"With --params; one of {', '.join(BYTES_PER_PARAMETER)}.")
    ] = None
    size: Annotated[str | None, _option("SIZE", "The size of one checkpoint.", "--bytes")] = None
    checkpoint: Annotated[
        str | None,
        _option("CKPT", "Take the size, nodes and stall from the run. Default, with no size: latest."),
    ] = None
    days: Annotated[
        str | None, _option("N", "The run's length, such as 76 or 12h. Default: endless; to simulate, 30.")
    ] = None
    nodes: Annotated[str | None, _option("N", "Default: 1.")] = None
    data_parallel: Annotated[
        str | None, _option("N", "Replicas of the model. Default: 1.", "--data-parallel", "--dp")
    ] = None
    broadcast: Annotated[
        bool, typer.Option(help="Whether replicas share one read, as in ckpt.restore, or each reads it all.")
    ] = True
    mtbf: Annotated[str | None, _option("DURATION", "Mean time between failures. Default: save.mtbf.")] = None
    stall: Annotated[
        str | None, _option("DURATION", "The cost of a save. Default: writing the first tier.")
    ] = None
    step_time: Annotated[str | None, _option("DURATION", "Needed where the policy counts steps.")] = None
    per_step: Annotated[
        list[str] | None, _option("METRIC=N", "How a milestone's metric grows. Repeatable.")
    ] = None
    rate: Annotated[
        list[str] | None,
        _option(
            "TIER=WRITE[,READ]", "A shared tier's speed in all, or a node's tier's on one node. Repeatable."
        ),
    ] = None
    bench: Annotated[
        list[Path] | None,
        options.file("--bench", 'From "tierctl bench --to". Repeat it for nodes that ran at once.'),
    ] = None

    def scenario(self, runs: Sequence[Run]) -> Scenario:
        """A real checkpoint is the first run's."""
        policies, size = [run.policy for run in runs], self._size()
        base = Scenario(size) if size else _of_real_checkpoint(runs, self.checkpoint or LATEST)
        if not self.step_time and any(map(_counts_steps, policies)):
            raise UsageError("the policy counts in steps; say how long one takes, like --step-time 10s")
        return replace(
            base,
            nodes=if_given("--nodes", self.nodes, parse_count) or base.nodes,
            data_parallel=if_given("--data-parallel", self.data_parallel, parse_count) or 1,
            broadcast=self.broadcast,
            days=if_given("--days", self.days, _parse_days),
            mtbf=if_given("--mtbf", self.mtbf, parse_duration),
            stall=if_given("--stall", self.stall, parse_duration) or base.stall,
            step_time=if_given("--step-time", self.step_time, parse_duration) or base.step_time,
            per_step=dict(options.pair("--per-step", text, _parse_amount) for text in self.per_step or ()),
            speeds=measured_speeds(self.bench or [], policies)
            | by_tier("--rate", self.rate, _parse_speed, policies),
        )

    def _size(self) -> int | None:
        if sum(way is not None for way in (self.params, self.size, self.checkpoint)) > 1:
            raise UsageError("give only one of --params, --bytes and --checkpoint")
        factors = sum(way is not None for way in (self.bytes_per_param, self.optimizer))
        if factors != (0 if self.params is None else 1):
            raise UsageError("--params goes with one of --bytes-per-param and --optimizer")
        if not (params := if_given("--params", self.params, parse_count)):
            return if_given("--bytes", self.size, parse_size)
        each = if_given("--bytes-per-param", self.bytes_per_param, _parse_amount)
        return math.ceil(params * (each or if_given("--optimizer", self.optimizer, _parse_optimizer) or 0))


def takes_scenario(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of Asked in place of the command's parameter `asked`."""
    shared = inspect.signature(Asked).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "asked" else [own])
    ]

    @functools.wraps(command)
    def gathering(**values: Any) -> None:
        asked = Asked(**{name: values.pop(name) for name in shared})
        command(asked=asked, **values)

    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def by_tier(
    option: str, texts: list[str] | None, parse: Callable[[str], T], policies: Sequence[Policy]
) -> dict[str, T]:
    pairs = (options.pair(option, text, parse) for text in texts or ())
    found = {options.name(name): value for name, value in pairs}
    names = [tier.name for policy in policies for tier in policy.tiers]
    for name in found.keys() - names:
        advice = suggest(name, dict.fromkeys(names)) if names else 'name the policy with "-c run.yaml"'
        raise UsageError(f'{option}: there is no tier "{name}"; {advice}')
    return found


def parse_share(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        share = float(number) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError(f'"{text}" is not a share from 0 to 100%; write it like 20% or 0.2')
    return share


def _parse_amount(text: str) -> float:
    amount = float(parse_number(text))
    if not 0 < amount < 1e18:
        raise ValueError(f'"{text}" is not a number above zero')
    return amount


def _parse_days(text: str) -> float:
    return parse_duration(text if text.strip()[-1:].isalpha() else f"{text}d") / DAY


def _parse_optimizer(text: str) -> int:
    if (name := text.strip().lower()) not in BYTES_PER_PARAMETER:
        raise ValueError(f'"{text}" is not known; use one of {", ".join(BYTES_PER_PARAMETER)}')
    return BYTES_PER_PARAMETER[name]


def _parse_speed(text: str) -> Speed:
    if re.search(r"[0-9],[0-9]", text) and re.search(r"[A-Za-z]", text):  # Not 1 byte, and 500 MB to read.
        raise ValueError(f'the comma in "{text}" parts two rates; write 1.5GB/s, or 1GB/s,5GB/s')
    write, _, read = text.partition(",")
    return Speed(parse_rate(write), parse_rate(read or write), "given")


def _counts_steps(policy: Policy) -> bool:
    intervals = (policy.save.every, *(tier.every for tier in policy.tiers))
    milestones = (tier.keep and "step" in tier.keep.milestones for tier in policy.tiers)
    return any(getattr(interval, "steps", None) for interval in intervals) or any(milestones)


def _of_real_checkpoint(runs: Sequence[Run], name: str) -> Scenario:
    advice = "give its size with --params 500B --bytes-per-param 14, or --bytes 7TB"
    if not runs:
        raise UsageError(f'there is no checkpoint to go by; name a run with "-c run.yaml", or {advice}')
    run, inventory = runs[0], runs[0].list_tiers()
    try:
        checkpoint = run.find(inventory, name)
    except (NotFound, Unreachable) as error:
        raise type(error)(f"{error}; or {advice}") from None
    journal = read_journal(run, run.listed(inventory))
    jobs = (
        start for start in inventory.marks.of(Start) if start.generation == checkpoint.position.generation
    )
    nodes = max((len(job.nodes or ()) for job in jobs), default=0) or 1
    return Scenario(checkpoint.bytes or 1, nodes, stall=pacing(run.policy, inventory, journal).cost)
