"""Overlapping windows of boundaries. These are static, so they are plain Python."""

from typing import NamedTuple

from flowjax.flow.settings import FlowSettings


class Windows(NamedTuple):
    """Windows of `length` boundaries over a model's boundaries `0 … blocks`."""

    starts: tuple[int, ...]
    length: int
    owners: tuple[int, ...]  # for each boundary, the latest window that has started
    anchors: tuple[int, ...]  # for each window but the last, the boundary where drift is read


def depth_windows(blocks: int, settings: FlowSettings) -> Windows:
    """The last window ends on the last boundary, and a shallow model shortens them all."""
    length = min(settings.window_length, blocks + 1)
    last = blocks + 1 - length
    starts = (*range(0, last, settings.window_stride), last)
    owners = tuple(sum(start <= boundary for start in starts) - 1 for boundary in range(blocks + 1))
    offset = length - 1 if settings.anchor == "last" else 0
    return Windows(starts, length, owners, tuple(start + offset for start in starts[:-1]))
