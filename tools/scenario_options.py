"""The options with which `size` and `simulate` describe a run: its size, nodes, failures and speeds."""

import functools
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import TypeAdapter

from tierctl.engine.operations.bench import BenchResult
from tierctl.engine.operations.save_stats import save_stats
from tierctl.engine.storage.journal import read_journal
from tierctl.engine.storage.run import Run
from tierctl.errors import NotFound, Unreachable, UsageError
from tierctl.policies.capacity.scenario import (
    BYTES_PER_PARAMETER,
    DAY,
    FailureModel,
    ParameterSize,
    Scenario,
    Speed,
)
from tierctl.policies.config.fields import suggest
from tierctl.policies.config.schema import Policy
from tierctl.policies.config.units import (
    format_size,
    parse_duration,
    parse_number,
    parse_pause,
    parse_rate,
    parse_size,
)
from tierctl.policies.planning.lineage import LATEST
from tierctl.tiers.format.marks import Start
from tierctl.tools.options import duration, file, parse_name, parse_pair, parsed, positive, typed

T = TypeVar("T")


def parse_share(text: str) -> float:
    """Parses a fraction from 0 to 1, written like 20% or 0.2."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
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


def _parse_optimizer(text: str) -> ParameterSize:
    if (name := text.strip().lower()) not in BYTES_PER_PARAMETER:
        raise ValueError(f'"{text}" is not known; use one of {", ".join(BYTES_PER_PARAMETER)}')
    return BYTES_PER_PARAMETER[name]


def _parse_speed(text: str) -> Speed:
    if re.search(r"[0-9],[0-9]", text) and re.search(r"[A-Za-z]", text):  # "1,5GB/s" has a decimal comma.
        raise ValueError(f'the comma in "{text}" separates two rates; write 1.5GB/s, or 1GB/s,5GB/s')
    write, _, read = text.partition(",")
    return Speed(parse_rate(write), parse_rate(read or write), "given")


_FACTOR = "With --params: the bytes saved per trained parameter, such as 14, of which 2 are weights."
_OPTIMIZER = f"With --params: one of {', '.join(BYTES_PER_PARAMETER)}."
_TRAINABLE = "With --params: how many are trained. The others are frozen, and have no optimizer state."
_WEIGHTS = "How much of a checkpoint is weights, for keep_weights. Default: from --params or the checkpoint."
_FROZEN = "How much of it never changes, for save.incremental. Default: from --trainable or the checkpoint."
_BF16_SIZE = 2
_CHECKPOINT = "Take the size, nodes and stall from this checkpoint. Default, if no size is given: latest."
_DAYS = "The length of the run, such as 76 or 12h. Default: endless; for simulate, 30."
_REPLICAS = "The number of replicas of the model. Default: 1."
_BROADCAST = "Whether replicas share one read, as in ckpt.restore, or each reads everything."
_MTBF = "The mean time between failures. Default: save.mtbf."
_STALL = "How long a save stalls training. Default: the time to write the first tier."
_PER_STEP = "How much a milestone's metric grows with each step. Repeatable."
_RATE = "The total speed of a shared tier, or one node's speed on a per-node tier. Repeatable."
_BENCH = 'A file from "tierctl bench --to". Repeat it for nodes that measured at the same time.'
_RESTART = "The time from a failure until the restore begins."
_NODE_FAILURES = "The fraction of the failures that also destroy one node's tiers."


@dataclass(frozen=True)
class ScenarioOptions:
    """The values of the options. Each field is an option of every command that has `takes_scenario`."""

    params: Annotated[int | None, positive("--params", "The number of parameters, such as 500B.")] = None
    bytes_per_param: Annotated[float | None, typed("N", _parse_amount, "--bytes-per-param", _FACTOR)] = None
    optimizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=_OPTIMIZER, autocompletion=lambda: [*BYTES_PER_PARAMETER]),
    ] = None
    size: Annotated[int | None, typed("SIZE", parse_size, "--bytes", "The size of one checkpoint.")] = None
    trainable: Annotated[int | None, positive("--trainable", _TRAINABLE)] = None
    weights_bytes: Annotated[int | None, typed("SIZE", parse_size, "--weights-bytes", _WEIGHTS)] = None
    frozen_bytes: Annotated[int | None, typed("SIZE", parse_size, "--frozen-bytes", _FROZEN)] = None
    checkpoint: Annotated[str | None, typer.Option(metavar="CKPT", help=_CHECKPOINT)] = None
    days: Annotated[float | None, typed("N", _parse_days, "--days", _DAYS)] = None
    nodes: Annotated[int | None, positive("--nodes", "The number of nodes. Default: 1.")] = None
    data_parallel: Annotated[int | None, positive("--data-parallel", _REPLICAS, "--dp")] = None
    broadcast: Annotated[bool, typer.Option(help=_BROADCAST)] = True
    mtbf: Annotated[float | None, duration("--mtbf", _MTBF)] = None
    restart: Annotated[str, typer.Option(metavar="DURATION", help=_RESTART)] = "5m"
    node_failures: Annotated[str, typer.Option(metavar="SHARE", help=_NODE_FAILURES)] = "30%"
    stall: Annotated[float | None, duration("--stall", _STALL)] = None
    step_time: Annotated[float | None, duration("--step-time", "How long one training step takes.")] = None
    per_step: Annotated[list[str] | None, typer.Option(metavar="METRIC=N", help=_PER_STEP)] = None
    rate: Annotated[list[str] | None, typer.Option(metavar="TIER=WRITE[,READ]", help=_RATE)] = None
    bench: Annotated[list[Path] | None, file("--bench", _BENCH)] = None

    def scenario(self, runs: Sequence[Run]) -> Scenario:
        """Builds the scenario. If no size is given, it comes from a checkpoint of the first run."""
        policies = [run.policy for run in runs]
        base = self._given_size() or _from_checkpoint(runs, self.checkpoint or LATEST)
        base = replace(
            base, weights=self.weights_bytes or base.weights, frozen=self.frozen_bytes or base.frozen
        )
        _require_consistent_sizes(base, policies)
        if not self.step_time and any(map(_counts_steps, policies)):
            raise UsageError("the policy counts in steps; say how long one takes, like --step-time 10s")
        return replace(
            base,
            nodes=self.nodes or base.nodes,
            data_parallel=self.data_parallel or 1,
            broadcast=self.broadcast,
            days=self.days,
            mtbf=self.mtbf,
            stall=self.stall or base.stall,
            step_time=self.step_time or base.step_time,
            per_step=dict(parse_pair("--per-step", text, _parse_amount) for text in self.per_step or ()),
            speeds=self._measured_speeds(policies) | by_tier("--rate", self.rate, _parse_speed, policies),
        )

    def failure_model(self) -> FailureModel:
        return FailureModel(
            node_share=parsed("--node-failures", self.node_failures, parse_share),
            restart=parsed("--restart", self.restart, parse_pause),
        )

    @functools.cached_property
    def bench_results(self) -> list[BenchResult]:
        return [result for path in self.bench or () for result in _read_bench(path)]

    def _measured_speeds(self, policies: Sequence[Policy]) -> dict[str, Speed]:
        """Combines the --bench results: the sum for a shared tier, and the slowest for a per-node tier."""
        speeds = {}
        for tier in (tier for policy in policies for tier in policy.tiers):
            results = (result for result in self.bench_results if result.name == tier.name)
            if rates := [(r.write_rate, r.read_rate) for r in results if r.write_rate and r.read_rate]:
                write, read = (
                    min(each) if tier.per_node else math.fsum(each) for each in zip(*rates, strict=True)
                )
                speeds[tier.name] = Speed(write, read, "measured")
        if self.bench and not speeds:
            raise UsageError(f"--bench: {self.bench[0]} has no speeds for any of the policy's tiers")
        return speeds

    def _given_size(self) -> Scenario | None:
        if sum(value is not None for value in (self.params, self.size, self.checkpoint)) > 1:
            raise UsageError("give only one of --params, --bytes and --checkpoint")
        factors = sum(value is not None for value in (self.bytes_per_param, self.optimizer))
        if factors != (0 if self.params is None else 1):
            raise UsageError("--params goes with one of --bytes-per-param and --optimizer")
        if self.params is None:
            if self.trainable:
                raise UsageError("--trainable goes with --params; otherwise give --frozen-bytes")
            return Scenario(self.size) if self.size else None
        if self.frozen_bytes:
            raise UsageError("with --params, give --trainable in place of --frozen-bytes")
        if (trained := self.trainable or self.params) > self.params:
            raise UsageError(
                f"--trainable is {trained:,}, which is more than the {self.params:,} of --params"
            )
        each = self._parameter_size()
        weights = self.weights_bytes or math.ceil(self.params * each.weight)
        frozen = weights * (self.params - trained) // self.params if self.trainable else None
        # With --bytes-per-param, the total is given, whatever the weights' share of it is.
        size = (
            (frozen or 0) + trained * sum(each)
            if self.bytes_per_param
            else weights + trained * each.optimizer
        )
        return Scenario(math.ceil(size), weights=weights, frozen=frozen)

    def _parameter_size(self) -> ParameterSize:
        if not self.bytes_per_param:
            return parsed("--optimizer", self.optimizer or "", _parse_optimizer)
        weight = min(self.bytes_per_param, _BF16_SIZE)
        return ParameterSize(weight, self.bytes_per_param - weight)


def _require_consistent_sizes(scenario: Scenario, policies: Sequence[Policy]) -> None:
    if not scenario.weights and any(policy.keeps_weights for policy in policies):
        raise UsageError(
            "the policy has keep_weights; say how large the weights are, like --weights-bytes 1TB"
        )
    sizes = {
        "the frozen part": scenario.frozen,
        "the weights": scenario.weights,
        "a checkpoint": scenario.bytes,
    }
    for (inner, small), (outer, large) in pairwise((name, size) for name, size in sizes.items() if size):
        if small > large:
            raise UsageError(
                f"{inner} ({format_size(small)}) cannot be larger than {outer} ({format_size(large)}); "
                "check --frozen-bytes and --weights-bytes"
            )


def takes_scenario(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command, so that each field of `ScenarioOptions` becomes one of its options.

    The command receives the values together, in its parameter `given`.
    """
    shared = inspect.signature(ScenarioOptions).parameters
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "given" else [own])
    ]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        given = ScenarioOptions(**{name: values.pop(name) for name in shared})
        command(given=given, **values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def by_tier(
    option: str, texts: list[str] | None, parse: Callable[[str], T], policies: Sequence[Policy]
) -> dict[str, T]:
    """Parses the TIER=VALUE pairs of a repeatable option. Each tier must be in one of the policies."""
    pairs = (parse_pair(option, text, parse) for text in texts or ())
    values = {parse_name(name): value for name, value in pairs}
    names = [tier.name for policy in policies for tier in policy.tiers]
    for name in values.keys() - names:
        advice = suggest(name, dict.fromkeys(names)) if names else 'name the policy with "-c run.yaml"'
        raise UsageError(f'{option}: there is no tier "{name}"; {advice}')
    return values


def _counts_steps(policy: Policy) -> bool:
    intervals = (policy.save.every, *(tier.every for tier in policy.tiers))
    keeps = (keep for tier in policy.tiers for keep in (tier.keep, tier.keep_weights) if keep)
    milestones = ("step" in keep.milestones for keep in keeps)
    return any(getattr(interval, "steps", None) for interval in intervals) or any(milestones)


def _from_checkpoint(runs: Sequence[Run], name: str) -> Scenario:
    """Returns a scenario with the sizes, the nodes and the stall of a real checkpoint."""
    advice = "give its size with --params 500B --bytes-per-param 14, or --bytes 7TB"
    if not runs:
        raise UsageError(f'there is no checkpoint to measure; name a run with "-c run.yaml", or {advice}')
    run, inventory = runs[0], runs[0].list_tiers()
    try:
        checkpoint = run.find(inventory, name)
    except (NotFound, Unreachable) as error:
        raise type(error)(f"{error}; or {advice}") from None
    journal = read_journal(run, run.listed(inventory))
    jobs = (job for job in inventory.marks.of(Start) if job.generation == checkpoint.position.generation)
    nodes = max((len(job.nodes or ()) for job in jobs), default=0) or 1
    return Scenario(
        checkpoint.bytes or 1,
        nodes,
        stall=save_stats(run.policy, inventory, journal).cost,
        weights=checkpoint.weights_only().bytes if checkpoint.weights else None,
        frozen=checkpoint.base.bytes if checkpoint.base else None,
    )


def _read_bench(path: Path) -> list[BenchResult]:
    """Reads a file that `tierctl bench --to` wrote."""
    try:
        results = TypeAdapter(list[BenchResult]).validate_python(json.loads(path.read_bytes())["tiers"])
        if not all(1 <= (n or 1) < math.inf for r in results for n in (r.write_rate, r.read_rate, r.total)):
            raise ValueError
        return results
    except OSError as error:
        raise UsageError(f"--bench: cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):  # Pydantic's ValidationError is a ValueError.
        raise UsageError(f'--bench: {path} is not what "tierctl bench --to" writes') from None
