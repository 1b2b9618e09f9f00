"""The parts of a self-contained HTML page, which has no scripts and fetches nothing.

Whatever is not `Html` is text, and is escaped wherever it goes. Charts are inline SVG, of values
that are zero or more.
"""

import html
import math
from collections.abc import Iterable, Mapping, Sequence

_START = '<!DOCTYPE html>\n<html lang="en"><head><meta name="generator" content="stager">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6676; --rule: #dde2e9;
  --paper: #fff; --card: #f4f6f9; --c0: #2563c9; --c1: #c9620e; --c2: #15865a; --c3: #9147b8 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa6b6; --rule: #333c49;
  --paper: #14181f; --card: #1e242e; --c0: #6ea3f7; --c1: #f0a05a; --c2: #52c79a; --c3: #c792e8 } }
body { margin: 0 auto; padding: 2rem 1.25rem; max-width: 56rem; background: var(--paper);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0 0 .25rem; font-size: 1.6rem }
h2 { margin: 2.25rem 0 .75rem; font-size: 1.15rem; border-bottom: 1px solid var(--rule) }
h3 { margin: 1.5rem 0 .5rem; font-size: 1rem }
.note, th, dt, figcaption { color: var(--soft) }
dl, .gallery { display: grid; gap: .75rem; margin: 1rem 0;
  grid-template-columns: repeat(auto-fill, minmax(8.25rem, 1fr)) }
dl div { padding: .6rem .9rem; border-radius: .4rem; background: var(--card) }
dt, figcaption { font-size: .8rem }
dd { margin: 0; font-size: 1.25rem; font-weight: 600 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top; white-space: pre-wrap }
th { font-size: .85rem; font-weight: 500 }
th, .figure { white-space: nowrap }
.figure { text-align: right }
td:first-child { min-width: 7rem }
.meter { display: inline-block; width: 8rem; height: .6rem; background: var(--card) }
.meter span { display: block; height: 100%; background: var(--c0) }
figure { margin: 0 }
img { width: 100%; height: 8.25rem; object-fit: contain; background: var(--card) }
svg { width: 100%; font-size: 12px; fill: var(--soft) }
"""

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 845, 30, 215
_CHARACTER = 7  # about how wide one is
_COLOURS = 4


class Html(str):
    """Markup that this package built."""


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    # Control characters and direction marks would hide or reorder parts of a name.
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return Html(html.escape(text))


def join(parts: Iterable[object]) -> Html:
    return Html("".join(map(escape, parts)))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` gives the attribute `class`, and `stroke_width` gives `stroke-width`."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{spelt}>" + ("" if name == "img" else f"{join(children)}</{name}>"))


def page(title: str, *body: object) -> bytes:
    return (
        f'{_START}<meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"{tag('body', tag('h1', title), *body)}</html>\n"
    ).encode()


def looks_like_page(first_bytes: bytes) -> bool:
    return first_bytes.lstrip().lower().startswith((b"<!doctype html", b"<html"))


def section(heading: str, *body: object) -> Html:
    return tag("section", tag("h2", heading), *body)


def note(*text: object) -> Html:
    return tag("p", *text, class_="note")


def figures(pairs: Iterable[tuple[str, object]]) -> Html:
    """A row of cards, each a label and a value."""
    return tag("dl", *(tag("div", tag("dt", label), tag("dd", value)) for label, value in pairs))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> Html:
    """The first `labels` columns are text, set left. The rest are figures, set right."""

    def row(kind: str, cells: Sequence[object]) -> Html:
        texts = [tag(kind, cell) for cell in cells[:labels]]
        return tag("tr", *texts, *(tag(kind, cell, class_="figure") for cell in cells[labels:]))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", tag("thead", row("th", header)), body)


def meter(part: float, whole: float) -> Html:
    """A small bar for a table's cell."""
    share = part / whole if whole else 0
    return tag("span", tag("span", style=f"width:{share:.1%}"), class_="meter")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bar_chart(
    labels: Sequence[str],
    values: Sequence[float],
    x_title: str,
    y_title: str,
) -> Html:
    plot = _Plot(labels, max(values, default=0))
    bars = [
        tag(
            "rect",
            tag("title", f"{labels[at]}: {format_number(value)}"),
            x=round(plot.x(at) - plot.bar_width / 2, 1),
            y=(top := min(plot.y(value), _BOTTOM - bool(value))),  # a rare value stays visible
            width=round(plot.bar_width, 1),
            height=round(_BOTTOM - top, 1),
            fill="var(--c0)",
        )
        for at, value in enumerate(values)
    ]
    return plot.svg(x_title, y_title, bars)


def line_chart(
    labels: Sequence[str],
    series: Mapping[str, Sequence[float]],
    x_title: str,
    y_title: str,
) -> Html:
    """Each series has a value for each label. Labels are evenly spaced, whatever they say."""
    plot = _Plot(labels, max((max(line, default=0) for line in series.values()), default=0))
    marks, legend_end = [], _RIGHT
    for number, (name, values) in enumerate(series.items()):
        colour = f"var(--c{number % _COLOURS})"
        points = [(plot.x(at), plot.y(value)) for at, value in enumerate(values)]
        path = " ".join(f"{x},{y}" for x, y in points)
        marks.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2))
        for label, value, (x, y) in zip(labels, values, points, strict=False):
            tip = tag("title", f"{name}, {label}: {format_number(value)}")
            marks.append(tag("circle", tip, cx=x, cy=y, r=3.5, fill=colour))
        if len(series) > 1:
            marks.append(
                tag("text", f"● {name}", x=legend_end, y=14, text_anchor="end", fill=colour)
            )
            legend_end -= _CHARACTER * (len(name) + 4)
    return plot.svg(x_title, y_title, marks)


class _Plot:
    def __init__(self, labels: Sequence[str], highest: float) -> None:
        self._labels = labels
        self._slot = (_RIGHT - _LEFT) / max(1, len(labels))
        self.bar_width = min(90, self._slot * 0.85)
        highest = highest or 1
        power = 10 ** math.floor(math.log10(highest / 5))
        step = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= highest)
        if isinstance(highest, int):  # counts have no fractions
            step = max(1, step)
        self._ticks: list[float] = [step * n for n in range(math.ceil(highest / step) + 1)]

    def x(self, at: int) -> float:
        return round(_LEFT + self._slot * (at + 0.5), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / self._ticks[-1], 1)

    def svg(self, x_title: str, y_title: str, marks: list[Html]) -> Html:
        frame = [
            tag("text", y_title, x=_LEFT, y=14),
            tag("text", x_title, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6, text_anchor="middle"),
        ]
        for tick in self._ticks:
            y = self.y(tick)
            frame.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="var(--rule)"))
            frame.append(tag("text", format_number(tick), x=_LEFT - 8, y=y + 4, text_anchor="end"))
        widest = _CHARACTER * (max(map(len, self._labels), default=0) + 1)
        for at in range(0, len(self._labels), math.ceil(widest / self._slot)):
            label = self._labels[at]
            frame.append(tag("text", label, x=self.x(at), y=_BOTTOM + 17, text_anchor="middle"))
        box, name = f"0 0 {_WIDTH} {_HEIGHT}", f"{y_title} by {x_title}"
        return tag("svg", *frame, *marks, viewBox=box, role="img", aria_label=name)
