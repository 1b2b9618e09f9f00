"""The parts of a self-contained HTML page, which has no scripts and fetches nothing.

Whatever is not `Html` is text, and is escaped wherever it goes. Charts are inline SVG, of values
that are zero or more.
"""

import html
import math
from collections.abc import Iterable, Sequence

from stager.files import OutFile, Place

_START = '<!DOCTYPE html>\n<html lang="en"><head><meta name="generator" content="stager">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6676; --rule: #dde2e9;
  --paper: #fff; --card: #f4f6f9; --bar: #2563c9 }
@media (prefers-color-scheme: dark) { :root { --ink: #e6eaf0; --soft: #9aa6b6; --rule: #333c49;
  --paper: #14181f; --card: #1e242e; --bar: #6ea3f7 } }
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
.meter span { display: block; height: 100%; background: var(--bar) }
figure { margin: 0 }
img { width: 100%; height: 8.25rem; object-fit: contain; background: var(--card) }
svg { width: 100%; font-size: 12px; fill: var(--soft) }
rect { fill: var(--bar) }
"""

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 845, 30, 215
_CHARACTER_WIDTH = 7


class Html(str):
    """Markup that this package built."""


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    # Control characters and direction marks would hide or reorder parts of a name.
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return Html(html.escape(text))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`class_` gives the attribute `class`, and `text_anchor` gives `text-anchor`."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inside = "".join(map(escape, children))
    return Html(f"<{name}{spelt}>" + ("" if name == "img" else f"{inside}</{name}>"))


def page(title: str, *body: object) -> bytes:
    return (
        f'{_START}<meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"{tag('body', tag('h1', title), *body)}</html>\n"
    ).encode()


def page_file(place: Place | None) -> OutFile | None:
    """Where --html is to be written, checked before the work begins."""

    def is_page(first_bytes: bytes) -> bool:
        return first_bytes.lstrip().lower().startswith((b"<!doctype html", b"<html"))

    return None if place is None else OutFile(place, "page", is_page)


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


def bar_chart(labels: Sequence[str], values: Sequence[float], x_title: str, y_title: str) -> Html:
    ticks = _ticks(max(values) or 1)
    slot = (_RIGHT - _LEFT) / len(labels)
    width = round(min(90, slot * 0.85), 1)
    # Where labels would overlap, only every so many is written.
    label_every = math.ceil(_CHARACTER_WIDTH * (max(map(len, labels)) + 1) / slot)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / ticks[-1], 1)

    parts = [
        tag("text", y_title, x=_LEFT, y=14),
        tag("text", x_title, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6, text_anchor="middle"),
    ]
    for tick in ticks:
        y = y_of(tick)
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke="var(--rule)"))
        parts.append(tag("text", format_number(tick), x=_LEFT - 8, y=y + 4, text_anchor="end"))
    for place, (label, value) in enumerate(zip(labels, values, strict=True)):
        x = round(_LEFT + slot * (place + 0.5))
        top = min(y_of(value), _BOTTOM - bool(value))  # a rare value stays visible
        tip, height = tag("title", f"{label}: {format_number(value)}"), round(_BOTTOM - top, 1)
        parts.append(tag("rect", tip, x=x - width / 2, y=top, width=width, height=height))
        if place % label_every == 0:
            parts.append(tag("text", label, x=x, y=_BOTTOM + 17, text_anchor="middle"))
    box, name = f"0 0 {_WIDTH} {_HEIGHT}", f"{y_title} by {x_title}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label=name)


def _ticks(highest: float) -> list[float]:
    """At most five round steps, from zero to `highest` or a little more."""
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= highest)
    if isinstance(highest, int):  # counts have no fractions
        step = max(1, step)
    return [step * n for n in range(math.ceil(highest / step) + 1)]
