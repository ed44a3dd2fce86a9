"""Lays out small charts, which the page's template draws as SVG."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# The plot's edges, inside a view of 360 by 240.
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 350, 10, 190
_MOST_TICKS = 11

Tick = tuple[float, str]


class Chart(NamedTuple):
    title: str
    axis: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    paths: dict[str, str]  # series -> its SVG path
    filled: bool
    slanted: bool = False  # the x axis has words
    guide: str = ""  # a dashed path
    edges: tuple[int, int, int] = (_LEFT, _RIGHT, _BOTTOM)


def line_chart(
    title: str, axis: str, series: Mapping[str, Sequence[tuple[Any, Any]]], diagonal: bool = False
) -> Chart:
    """With `diagonal`, both axes run from 0 to 1."""
    points = np.concatenate([np.array(own, float) for own in series.values()])
    xs, ys = (_ticks([1.0] if diagonal else values) for values in points.T)

    def path(own: Iterable[tuple[float, float]]) -> str:
        return "M" + "L".join(f"{_x(x, xs):.1f} {_y(y, ys):.1f}" for x, y in own)

    x_ticks = [(_x(value, xs), f"{value:g}") for value in xs]
    paths = {name: path(own) for name, own in series.items()}
    guide = path([(0, 0), (1, 1)]) if diagonal else ""
    return Chart(title, axis, x_ticks, _y_ticks(ys), paths, filled=False, guide=guide)


def bar_chart(title: str, axis: str, names: Any, series: Mapping[str, Any]) -> Chart:
    ys, room = _ticks(np.concatenate(list(series.values()))), (_RIGHT - _LEFT) / len(names)
    width, floor = 0.84 * room / len(series), _y(0, ys)

    def path(index: int, values: Iterable[float]) -> str:
        lefts = _LEFT + room * (np.arange(len(names)) + 0.08) + index * width
        bars = zip(lefts, values, strict=True)
        return "".join(
            f"M{x:.1f} {floor:.1f}V{_y(y, ys):.1f}h{width:.1f}V{floor:.1f}z" for x, y in bars
        )

    worded = isinstance(names[0], str)
    x_ticks = [
        (_LEFT + room * (at + 0.5), name if worded else f"{name:g}")
        for at, name in enumerate(names)
    ]
    paths = {name: path(index, values) for index, (name, values) in enumerate(series.items())}
    every = 1 if worded else -(-len(names) // _MOST_TICKS)
    return Chart(title, axis, x_ticks[::every], _y_ticks(ys), paths, filled=True, slanted=worded)


def _ticks(values: Any) -> np.ndarray:
    """Round numbers that span the values and zero."""
    low, high = min(np.min(values), 0), max(np.max(values), 1e-9)
    unit = 10 ** np.floor(np.log10((high - low) / 5))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= 7)
    return step * np.arange(np.floor(low / step), np.ceil(high / step - 1e-9) + 1)


def _y_ticks(ys: np.ndarray) -> list[Tick]:
    return [(_y(value, ys), f"{value:g}") for value in ys]


def _x(value: float, ticks: np.ndarray) -> float:
    return float(np.interp(value, ticks[[0, -1]], [_LEFT, _RIGHT]))


def _y(value: float, ticks: np.ndarray) -> float:
    return float(np.interp(value, ticks[[0, -1]], [_BOTTOM, _TOP]))
