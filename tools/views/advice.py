"""Shows the better policy that `tierctl size` has found: its lines, its gain and its cost."""

from dataclasses import asdict
from typing import Any

from tierctl.policies.capacity.advice import Advice
from tierctl.policies.capacity.sizing import TierSize
from tierctl.policies.config.units import format_size
from tierctl.tools import render


def as_data(advice: Advice) -> dict[str, Any]:
    return {
        "goodput": advice.goodput,
        "changes": [change._asdict() for change in advice.changes],
        "tiers": list(map(asdict, advice.tiers)),
    }


def show(advice: Advice, goodput: float, tiers: list[TierSize], nodes: int) -> None:
    """`goodput` and `tiers` are those of the present policy."""
    before = {tier.name: tier for tier in tiers}
    render.line()
    render.line(f"these lines raise the goodput from {goodput:.1%} to {advice.goodput:.1%}:")
    for name in dict.fromkeys(change.tier for change in advice.changes):
        if name is None:
            render.line("  save:")
        else:
            render.line(f"  - name: {name}" + "    # a new tier, before the others" * (name not in before))
        for _, key, value in (change for change in advice.changes if change.tier == name):
            render.line(f"    # remove {key}" if value is None else f"    {key}: {value}")
    memory, *lower = advice.tiers
    each = " on each node" * (nodes > 1)
    now = format_size(before[memory.name].peak_bytes) if memory.name in before else "none"
    render.line(
        f'tier "{memory.name}" then needs {format_size(memory.peak_bytes)} of memory{each}, now {now}'
    )
    for tier in (tier for tier in lower if tier.bytes_per_day):
        then, now = _wear(tier), _wear(before[tier.name])
        comparison = "as now" if then == now else f"now {now}"
        render.line(f'tier "{tier.name}" is then written {then}{each * tier.per_node}, {comparison}')


def _wear(tier: TierSize) -> str:
    return f"{format_size(tier.bytes_per_day)} a day" + (f" ({tier.dwpd:.3g} DWPD)" if tier.dwpd else "")
