"""The parts of a page. Whatever is not `Html` is text, and is escaped wherever it goes."""

import html
from collections.abc import Iterable, Sequence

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
