"""Arranges token sequences into a few fixed shapes, so that few programs are compiled.

A batch is some lanes of one width. A lane holds its sequences as a prefix tree laid out depth
first, so a system prompt or a context that several rows share is computed once.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

Tokens = Int[np.ndarray, " token"]
Item = TypeVar("Item")

LANE_TOKENS = 4096
_ROLE_SHIFT = 24
# A packed lane is nearly full, so it needs fewer widths than a lane of one row.
_HALVES_FROM, _LONE_HALVES_FROM = 2048, 256
# Rows that share this many tokens, beyond what all rows share, are kept in one lane.
_WORTH_SHARING = 16


class LanePlan(NamedTuple):
    """Lanes are filled to the best of `capacities`, and stacked to `stack` tokens a device."""

    capacities: tuple[int, ...] = (LANE_TOKENS,)
    stack: int = 0  # at least one lane
    doubling: int = 100_000  # the lane width at which a token costs twice as much


class Placement(NamedTuple):
    sequence: int
    lane: int
    slots: Tokens  # where each of the sequence's tokens lies


class Batch(NamedTuple):
    """`positions`, `reach` and `lengths` are those of the decoder's `Layout`."""

    ids: Int[np.ndarray, "lane slot"]
    positions: Int[np.ndarray, "lane slot"]
    reach: Int[np.ndarray, "lane slot"]
    lengths: Int[np.ndarray, " lane"]
    roles: Int[np.ndarray, "lane slot"]
    parents: Int[np.ndarray, "lane slot"]  # the slot of the token before; a first token's own
    placements: list[Placement]


def with_roles(ids: Tokens, roles: Tokens) -> Tokens:
    """A sequence whose tokens share a slot only with tokens in the same role."""
    return ids | (roles.astype(np.int32) << _ROLE_SHIFT)


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def round_up(size: int, smallest: int, ratio: int = 2) -> int:
    """The first of `smallest`, `smallest * ratio`, … that holds `size`."""
    while smallest < size:
        smallest *= ratio
    return smallest


def half_steps(size: int, smallest: int, halves_from: int) -> int:
    """As `round_up`, with a step between each pair from `halves_from` up."""
    whole = round_up(size, smallest)
    return whole * 3 // 4 if whole >= halves_from and size <= whole * 3 // 4 else whole


def lane_width(tokens: int, halves_from: int = _HALVES_FROM) -> int:
    """Powers of two, with a step between them where padding starts to cost seconds."""
    return half_steps(tokens, 64, halves_from)


def packed_batches(
    sequences: Sequence[Tokens],
    shards: int,
    max_rows: int | None,
    rope_switch: int | None,
    plan: LanePlan = LanePlan(),
) -> Iterator[Batch]:
    """Batches of a multiple of `shards` lanes, each filled with as many sequences as fit."""
    if max_rows and plan.stack:  # one lane a device, so that fewer rows need less memory
        plan = LanePlan((max(plan.capacities),))
    max_rows = max_rows or len(sequences) or 1
    used = min(shards, max_rows)
    lane_rows = max_rows if plan.stack else max_rows // used
    # LongRoPE turns a whole lane one way or the other.
    regimes = [rope_switch is not None and len(tokens) > rope_switch for tokens in sequences]
    for members in grouped(regimes):
        filled = _fill_lanes(sequences, members, used, lane_rows, plan)
        for lanes, count in _batches_of(filled, used, plan):
            yield _assemble(sequences, [lane.members for lane in lanes], count + -count % shards)


def padded_batches(
    sequences: Sequence[Tokens],
    kinds: Sequence[Hashable],
    lanes: int,
    max_rows: int | None,
    tokens: int,
) -> Iterator[Batch]:
    """One sequence a lane, in a multiple of `lanes` lanes that hold about `tokens` tokens each.

    A batch's shape follows from each member's own width and kind, never from its batch-mates.
    """
    widths = [lane_width(len(sequence), _LONE_HALVES_FROM) for sequence in sequences]
    for members in grouped(list(zip(widths, kinds, strict=True))):
        rows = lanes * max(1, tokens // widths[members[0]])
        rows = min(rows, max_rows or rows)
        for chosen in chunks(members, rows):
            yield _assemble(
                sequences, [[index] for index in chosen], rows + -rows % lanes, _LONE_HALVES_FROM
            )


def grouped(keys: Sequence[Hashable]) -> Iterable[list[int]]:
    """The indices that share each key."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups.values()


def common_prefix(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    different = np.flatnonzero(a[:size] != b[:size])
    return int(different[0]) if different.size else size


class _Bundle(NamedTuple):
    """Sequences that go into a lane together, and the slots that they need."""

    members: tuple[int, ...]
    size: int

    def joined(self, other: "_Bundle", shared: int) -> "_Bundle":
        return _Bundle(self.members + other.members, self.size + other.size - shared)


def _fill_lanes(
    sequences: Sequence[Tokens], members: list[int], shards: int, max_rows: int, plan: LanePlan
) -> list[_Bundle]:
    """Bundles sequences with a common prefix, and packs the bundles. Widest lane first."""
    order = sorted(members, key=lambda index: sequences[index].tobytes())
    shared = [0] + [
        common_prefix(sequences[a], sequences[b]) for a, b in zip(order, order[1:], strict=False)
    ]
    universal = min(shared[1:], default=0)
    total = sum(len(sequences[index]) for index in order) - sum(shared)
    # A small job is spread over all the lanes of one batch.
    whole = lane_width(total // shards + universal)
    capacities = [whole] if whole <= min(plan.capacities) else plan.capacities

    bundles: list[_Bundle] = []
    for index, common in zip(order, shared, strict=True):
        alone = _Bundle((index,), len(sequences[index]))
        if common >= universal + _WORTH_SHARING:
            last, both = bundles[-1], bundles[-1].joined(alone, common)
            if (
                both.size <= max(*capacities, lane_width(last.size))
                and len(both.members) <= max_rows
            ):
                bundles[-1] = both
                continue
        bundles.append(alone)

    packings = (_best_fit(bundles, universal, capacity, max_rows) for capacity in capacities)
    cheapest = min(packings, key=lambda lanes: _cost(lanes, shards, plan))
    return sorted(cheapest, key=lambda lane: -lane.size)


def _best_fit(bundles: list[_Bundle], shared: int, capacity: int, max_rows: int) -> list[_Bundle]:
    """Largest bundle first, each into the fullest lane that has room for it."""

    def room(lane: _Bundle) -> int:
        return (
            -1
            if len(lane.members) == max_rows
            else max(capacity, lane_width(lane.size)) - lane.size
        )

    lanes: list[_Bundle] = []
    for bundle in sorted(bundles, key=lambda bundle: -bundle.size):
        for at in range(bisect_left(lanes, bundle.size - shared, key=room), len(lanes)):
            if len(lanes[at].members) + len(bundle.members) <= max_rows:
                bundle = lanes.pop(at).joined(bundle, shared)
                break
        insort(lanes, bundle, key=room)
    return lanes


def _batches_of(
    lanes: list[_Bundle], shards: int, plan: LanePlan
) -> Iterator[tuple[list[_Bundle], int]]:
    """Each batch's lanes, and how many it has with the empty ones. The widest must come first."""
    start = 0
    while start < len(lanes):
        stacked = plan.stack // lane_width(lanes[start].size) if len(lanes) > shards else 1
        count = shards * max(stacked, 1)
        yield lanes[start : start + count], count
        start += count


def _cost(lanes: list[_Bundle], shards: int, plan: LanePlan) -> float:
    batches = _batches_of(sorted(lanes, key=lambda lane: -lane.size), shards, plan)
    shapes = [(count, lane_width(some[0].size)) for some, count in batches]
    return sum(count * width * (1 + width / plan.doubling) for count, width in shapes)


def _assemble(
    sequences: Sequence[Tokens],
    contents: Sequence[Sequence[int]],
    lanes: int,
    halves_from: int = _HALVES_FROM,
) -> Batch:
    placements, widest = [], 0
    for lane, members in enumerate(contents):
        used, previous, path = 0, np.zeros(0, np.int32), np.zeros(0, np.int32)
        for index in sorted(members, key=lambda index: sequences[index].tobytes()):
            tokens = sequences[index]
            common = common_prefix(previous, tokens)
            fresh = np.arange(used, used + len(tokens) - common, dtype=np.int32)
            used, previous, path = used + len(fresh), tokens, np.concatenate([path[:common], fresh])
            placements.append(Placement(index, lane, path))
        widest = max(widest, used)

    width = lane_width(widest, halves_from)
    ids, positions = np.zeros((2, lanes, width), np.int32)
    reach = np.tile(np.arange(1, width + 1, dtype=np.int32), (lanes, 1))
    lengths, parents = np.zeros(lanes, np.int32), reach - 1
    for index, lane, slots in placements:
        ids[lane, slots], positions[lane, slots] = sequences[index], np.arange(len(slots))
        reach[lane, slots] = np.maximum(reach[lane, slots], slots[-1] + 1)
        lengths[lane] = max(lengths[lane], len(slots))
        parents[lane, slots[1:]] = slots[:-1]
    roles, ids = np.divmod(ids, 1 << _ROLE_SHIFT)
    return Batch(ids, positions, reach, lengths, roles, parents, placements)
