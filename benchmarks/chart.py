"""Draws the benchmarks' times as bars, two panels to a row."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Report, is_peer, ms


def draw(reports: Mapping[str, Report], path: Path) -> None:
    panels = [panel for report in reports.values() for panel in report.panels.items()]
    rows = max(1, len(panels) // 2)
    figure = Figure(figsize=(11, 3 * rows), layout="constrained")
    for place, (title, seconds) in enumerate(panels, start=1):
        names = sorted(seconds, key=lambda name: -seconds[name])
        colours = ["#8c96a3" if is_peer(n) else "#0b6bcb" if "tierctl" in n else "#d5d9de" for n in names]
        axes = figure.add_subplot(rows, 2, place)
        bars = axes.barh(names, [seconds[name] for name in names], color=colours)
        axes.bar_label(bars, [ms(seconds[name]) for name in names], padding=3, fontsize=9)
        axes.set_title(f"{title}, ms", loc="left", fontweight="bold", fontsize=11)
        axes.tick_params(left=False, bottom=False, labelbottom=False, labelsize=9)
        axes.spines[:].set_visible(False)
        axes.margins(x=0.12)
    figure.savefig(path, dpi=110)
