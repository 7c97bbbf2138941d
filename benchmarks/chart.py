"""The chart for the docs: how many times as fast as the fastest peer bikesched is, on each workload."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Results

# Mid-tones on a transparent ground have a contrast of over 4 to 1 on white and on near-black alike.
INK = "#767d87"
BAR = "#2f81d8"


def draw(results: Results, path: Path) -> None:
    """Draw a bar for each workload that has a ratio. Bars start at parity, so a loss points left."""
    bars = [(row.title, row.ratio, row.fastest_peer) for row in results.rows.values() if row.ratio]
    if not bars:
        raise SystemExit("There is nothing to chart: no workload has a figure for both bikesched and a peer.")
    titles, ratios, peers = zip(*sorted(bars, key=lambda bar: bar[1]), strict=True)
    with matplotlib.rc_context({"font.size": 11, "text.color": INK, "svg.hashsalt": "bikesched"}):
        figure = Figure(figsize=(8, 1 + 0.36 * len(bars)), layout="constrained")
        axes = figure.subplots()
        axes.barh(titles, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=BAR)
        for place, (ratio, peer) in enumerate(zip(ratios, peers, strict=True)):
            label = f"{ratio:.{0 if ratio >= 10 else 1}f}x {peer}"
            axes.annotate(label, (max(ratio, 1), place), xytext=(6, 0), textcoords="offset points", va="center")
        axes.axvline(1, color=INK, linewidth=1)
        axes.set_xscale("log")
        ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_xlim(min(1, *ratios) * 0.95, max(2, *ratios) * 3)
        axes.minorticks_off()
        axes.tick_params(length=0, pad=6, colors=INK)
        axes.spines[:].set_visible(False)
        axes.set_title("bikesched's speed, as a multiple of the fastest peer's (log scale)", loc="left", fontsize=11)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
