"""Bar and line charts as inline SVG. Values are zero or more."""

import math
from collections.abc import Callable, Mapping, Sequence

from stager.pages.kit import Html, tag

Format = Callable[[float], str]

_WIDTH, _HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 78, 845, 30, 215
_CHARACTER = 7  # about how wide one is
_COLOURS = 4


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bar_chart(
    labels: Sequence[str],
    values: Sequence[float],
    x_title: str,
    y_title: str,
    y_format: Format = _number,
) -> Html:
    plot = _Plot(labels, max(values, default=0), y_format)
    bars = [
        tag(
            "rect",
            tag("title", f"{labels[at]}: {y_format(value)}"),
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
    y_format: Format = _number,
) -> Html:
    """Each series has a value for each label. Labels are evenly spaced, whatever they say."""
    plot = _Plot(
        labels, max((max(line, default=0) for line in series.values()), default=0), y_format
    )
    marks, legend_end = [], _RIGHT
    for number, (name, values) in enumerate(series.items()):
        colour = f"var(--c{number % _COLOURS})"
        points = [(plot.x(at), plot.y(value)) for at, value in enumerate(values)]
        path = " ".join(f"{x},{y}" for x, y in points)
        marks.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=2))
        for label, value, (x, y) in zip(labels, values, points, strict=False):
            tip = tag("title", f"{name}, {label}: {y_format(value)}")
            marks.append(tag("circle", tip, cx=x, cy=y, r=3.5, fill=colour))
        if len(series) > 1:
            marks.append(
                tag("text", f"● {name}", x=legend_end, y=14, text_anchor="end", fill=colour)
            )
            legend_end -= _CHARACTER * (len(name) + 4)
    return plot.svg(x_title, y_title, marks)


class _Plot:
    def __init__(self, labels: Sequence[str], highest: float, y_format: Format) -> None:
        self._labels = labels
        self._y_format = y_format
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
            frame.append(tag("text", self._y_format(tick), x=_LEFT - 8, y=y + 4, text_anchor="end"))
        widest = _CHARACTER * (max(map(len, self._labels), default=0) + 1)
        for at in range(0, len(self._labels), math.ceil(widest / self._slot)):
            label = self._labels[at]
            frame.append(tag("text", label, x=self.x(at), y=_BOTTOM + 17, text_anchor="middle"))
        box, name = f"0 0 {_WIDTH} {_HEIGHT}", f"{y_title} by {x_title}"
        return tag("svg", *frame, *marks, viewBox=box, role="img", aria_label=name)
