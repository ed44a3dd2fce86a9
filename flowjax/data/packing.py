"""Chooses which sequences share a lane, and which lanes a batch, so that little is padding."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flowjax.data.batching import (
    Batch,
    Tokens,
    assemble,
    grouped,
    lane_width,
    shared_slots,
    slots_needed,
)

# Rows that share this many tokens, beyond what all rows share, are kept in one lane.
_WORTH_SHARING = 16


class LanePlan(NamedTuple):
    """Lanes are filled to the best of `capacities`, and stacked to `stack` tokens a device."""

    capacities: tuple[int, ...] = (4096,)
    stack: int = 0  # at least one lane
    doubling: int = 100_000  # the lane width at which a token costs twice as much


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
    max_rows = max_rows or shards * (len(sequences) + 1)
    used = min(shards, max_rows)
    # LongRoPE turns a whole lane one way or the other.
    regimes = [rope_switch is not None and len(tokens) > rope_switch for tokens in sequences]
    for members in grouped(regimes):
        filled = _fill_lanes(sequences, members, used, max_rows // used, plan)
        for lanes, count in _batches_of(filled, used, plan):
            yield assemble(sequences, [lane.members for lane in lanes], count + -count % shards)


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
        shared_slots(sequences[a], sequences[b]) for a, b in zip(order, order[1:], strict=False)
    ]
    universal = min(shared[1:], default=0)
    total = sum(slots_needed(sequences[index]) for index in order) - sum(shared)
    # A small job is spread over all the lanes of one batch.
    whole = lane_width(total // shards + universal)
    capacities = [whole] if whole <= min(plan.capacities) else plan.capacities

    bundles: list[_Bundle] = []
    for index, common in zip(order, shared, strict=True):
        alone = _Bundle((index,), slots_needed(sequences[index]))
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
        is_full = len(lane.members) == max_rows
        return -1 if is_full else max(capacity, lane_width(lane.size)) - lane.size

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
