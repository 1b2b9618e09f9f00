"""Markdown tables that also read well in a terminal."""

from collections.abc import Sequence


def number(value: float) -> str:
    """Three significant digits, which is already more than a benchmark can repeat."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def ratio(value: float, reference: float) -> str:
    return f"{value / reference:.2f}\N{MULTIPLICATION SIGN}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are text, set left. The rest are figures, set right."""
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = [("-" if at < labels else ":").rjust(width, "-") for at, width in enumerate(widths)]

    def line(row: Sequence[str]) -> str:
        cells = [
            cell.ljust(widths[at]) if at < labels else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        ]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [header, rule, *rows]))
