"""The chart for the docs: how many times as fast as the fastest peer bikesched is, on each workload."""

import statistics
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import Results, system_of
from benchmarks.table import flush_name, ratio_range

# Mid-tones on a transparent ground have a contrast of over 4 to 1 on white and on near-black alike.
INK = "#767d87"
BARS = ("#2f81d8", "#bf6516", "#2b8a57")
GAP = 0.5  # between workloads, in bars


def draw(results: Results, path: Path) -> None:
    """Draw a bar for each ratio's median and a line for its range. Bars start at parity, so a loss points left."""
    workloads = [[row for row in rows.values() if row.ratios()] for rows in results.by_title().values()]
    workloads = sorted(filter(None, workloads), key=lambda rows: -statistics.median(rows[0].ratios()))
    if not workloads:
        raise SystemExit("There is nothing to chart: no workload has a figure for both bikesched and a peer.")
    colours = dict(zip(results.flushes, cycle(BARS), strict=False))
    every_ratio = [ratio for row in results.rows for ratio in row.ratios()]
    height = sum(len(rows) + GAP for rows in workloads)
    with matplotlib.rc_context({"font.size": 10, "text.color": INK, "svg.hashsalt": "bikesched"}):
        figure = Figure(figsize=(8, 1.2 + 0.21 * height), layout="constrained")
        axes = figure.subplots()
        top, middles = 0.0, []
        for rows in workloads:
            for index, row in enumerate(rows):
                y, ratios = top + index, row.ratios()
                axes.barh(y, statistics.median(ratios) - 1, left=1, height=0.8, color=colours[row.flush_ms])
                axes.plot([min(ratios), max(ratios)], [y, y], color=INK, marker="|", linewidth=1)
                label = f"{ratio_range(ratios)} {system_of(row.peers[0])}"
                axes.annotate(label, (max(1, *ratios), y), xytext=(6, 0), textcoords="offset points", va="center")
            middles.append(top + (len(rows) - 1) / 2)
            top += len(rows) + GAP
        axes.set_yticks(middles, [rows[0].title.replace("`", "") for rows in workloads])
        axes.set_ylim(height - GAP, -1)
        axes.axvline(1, color=INK, linewidth=1)
        axes.set_xscale("log")
        ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_xlim(min(1, *every_ratio) * 0.95, max(2, *every_ratio) * 6)
        axes.minorticks_off()
        axes.tick_params(length=0, pad=6, colors=INK)
        axes.spines[:].set_visible(False)
        axes.set_title("bikesched's speed, as a multiple of the fastest peer's (log scale)", loc="left", fontsize=11)
        if any(colours):
            keys = [Patch(color=colour, label=flush_name(flush)) for flush, colour in colours.items()]
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
