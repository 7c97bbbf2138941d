"""The results as Markdown."""

from benchmarks.results import Results, Row


def markdown(results: Results) -> str:
    """The figures, how many jobs lie behind each, and how they were taken."""
    names, rows = list(results.entrants), results.rows.values()
    figures = [[f"{row.title} ({row.unit})", *(_figure(row, name) for name in names), *_verdict(row)] for row in rows]
    sizes = [[row.title, *(_jobs(row, name) for name in names)] for row in rows]
    scale = "" if results.scale == 1 else f" at {results.scale:g} times the full size"
    return "\n\n".join(
        [
            _table(["Workload", *names, "Fastest peer", "Ratio", "Goal"], figures),
            f"Median of {results.rounds}{scale}, on {results.machine}. n/a: the system lacks the feature. "
            "†: a slow peer, given only about as many jobs as it manages in a few seconds or less.",
            _table(["Jobs in one measurement", *names], sizes),
            "\n".join(f"- {e.package} {e.version}: {e.tuning}." for e in results.entrants.values()),
        ]
    )


def _figure(row: Row, name: str) -> str:
    if not (cell := row.cells.get(name)):
        return "n/a"
    if cell.error:
        return "failed"
    figure = f"{cell.median:.2f}" if row.unit == "ms" else f"{float(f'{cell.median:.3g}'):,.0f}"
    return f"{figure}†" if cell.short else figure


def _jobs(row: Row, name: str) -> str:
    return f"{row.cells[name].jobs:,}" if name in row.speeds else ""


def _verdict(row: Row) -> list[str]:
    if row.ratio is None:
        return [row.fastest_peer or "", "", f"{row.goal:g}x"]
    return [
        row.fastest_peer or "",
        f"**{row.ratio:.2f}x**",
        f"{row.goal:g}x, {'met' if row.ratio >= row.goal else 'missed'}",
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
