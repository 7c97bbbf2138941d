"""The results as Markdown."""

from benchmarks.results import Results, Row

NOTES = (
    "A figure is the median of its rounds, and a ratio the lowest to the highest of the rounds' ratios. "
    "†: a slow peer, given only about as many jobs as it manages in a few seconds or less."
)
SLOW_NOTE = "The slower flush is PostgreSQL's `commit_delay`, so systems that do not use PostgreSQL are left out of it."


def markdown(results: Results) -> str:
    """The ratios, with a set of columns for each flush time. Then every figure, and how they were taken."""
    header = ["Workload"]
    for flush in results.flushes:
        header += [f"{flush_name(flush)}: bikesched" if flush else "bikesched", "Fastest peer", "Ratio", "Goal"]
    summary, details = [], []
    for title, rows in results.by_title().items():
        summary.append([f"{title} ({next(iter(rows.values())).unit})"])
        for flush in results.flushes:
            summary[-1] += _summary(rows[flush]) if flush in rows else [""] * 4
        details += [f"- {title}, {flush_name(flush).lower()}: {_details(row)}." for flush, row in rows.items()]
    scale = "" if results.scale == 1 else f", at {results.scale:g} times the full size"
    return "\n\n".join(
        [
            _table(header, summary),
            f"On {results.machine}{scale}. {NOTES} {SLOW_NOTE if any(results.flushes) else ''}".strip(),
            "Every figure, with its rounds x the jobs in each:",
            "\n".join(details),
            "Tuning:",
            "\n".join(f"- {package}: {tuning}." for package, tuning in results.tunings.items()),
        ]
    )


def flush_name(flush_ms: float) -> str:
    return f"{flush_ms:g} ms flush" if flush_ms else "Local flush"


def ratio_range(ratios: list[float]) -> str:
    """Such as "2.8 to 3.1x"."""
    ends = (f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}" for ratio in (min(ratios), max(ratios)))
    return " to ".join(dict.fromkeys(ends)) + "x"


def _summary(row: Row) -> list[str]:
    ours = _figure(row, row.ours[0]) if row.ours else ""
    peer = f"{row.peers[0]} {_figure(row, row.peers[0])}" if row.peers else ""
    ratio = f"**{ratio_range(ratios)}**" if (ratios := row.ratios()) else ""
    judged = row.ratios(row.goal_against)
    if judged and judged != ratios:
        ratio += f"; {ratio_range(judged)} {row.goal_against}"
    if failed := [name for name, cell in row.cells.items() if cell.error]:
        ratio += f" ({'; '.join(failed)} failed)"
    return [ours, peer, ratio.strip(), _verdict(row, judged)]


def _verdict(row: Row, ratios: list[float]) -> str:
    if row.goal is None:
        return ""
    goal = f"{row.goal:g}x {row.goal_against or ''}".strip()
    if not ratios:
        return goal
    met = sum(ratio >= row.goal for ratio in ratios)
    return f"{goal}, {'missed' if not met else 'met' if met == len(ratios) else f'met in {met} of {len(ratios)}'}"


def _details(row: Row) -> str:
    return "; ".join(
        f"{name} {_figure(row, name)} ({len(row.cells[name].samples)} x {row.cells[name].jobs:,})"
        for name in row.ours + row.peers
    )


def _figure(row: Row, name: str) -> str:
    cell = row.cells[name]
    figure = f"{cell.median:.2f}" if row.unit == "ms" else f"{float(f'{cell.median:.3g}'):,.0f}"
    return f"{figure}†" if cell.short else figure


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))
