"""Arranges token sequences into a few fixed shapes, so that few programs are compiled.

A batch is some lanes of one width. A lane holds its sequences as a prefix tree laid out depth
first, so a system prompt or a context that several rows share is computed once.

A token's slot and its position are both even or both odd. A CPU adds bfloat16 products in pairs,
so this keeps its rounding of a row the same wherever the row lies.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

Tokens = Int[np.ndarray, " token"]
Item = TypeVar("Item")

_ROLE_SHIFT = 24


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


def lane_width(tokens: int, halves_from: int = 2048) -> int:
    """Powers of two, with a step between them where padding starts to cost seconds."""
    return half_steps(tokens, 64, halves_from)


def grouped(keys: Sequence[Hashable]) -> Iterable[list[int]]:
    """The indices that share each key."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups.values()


def slots_needed(tokens: Tokens) -> int:
    return len(tokens) + len(tokens) % 2


def shared_slots(a: Tokens, b: Tokens) -> int:
    common = common_prefix(a, b)
    return slots_needed(a) if common == len(a) == len(b) else common // 2 * 2


def common_prefix(a: Tokens, b: Tokens) -> int:
    size = min(len(a), len(b))
    different = np.flatnonzero(a[:size] != b[:size])
    return int(different[0]) if different.size else size


def assemble(sequences: Sequence[Tokens], contents: Sequence[Sequence[int]], lanes: int) -> Batch:
    """`contents` has each lane's sequences; any further lanes stay empty."""
    placements, widest = [], 0
    for lane, members in enumerate(contents):
        used, previous, path = 0, np.zeros(0, np.int32), np.zeros(0, np.int32)
        for index in sorted(members, key=lambda index: sequences[index].tobytes()):
            tokens = sequences[index]
            common = shared_slots(previous, tokens)
            fresh = np.arange(used, used + len(tokens) - common, dtype=np.int32)
            used += slots_needed(tokens) - common
            previous, path = tokens, np.concatenate([path[:common], fresh])
            placements.append(Placement(index, lane, path))
        widest = max(widest, used)

    width = lane_width(widest)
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
