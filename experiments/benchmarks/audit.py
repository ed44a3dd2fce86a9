"""A whole audit, from text to verdicts, beside a bare `transformers` forward pass."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import flowjax
from experiments.benchmarks.bench import LONG_ANSWERS, LONG_CONTEXTS, PAPER, SHARED, SHORT, Bench
from experiments.benchmarks.timing import best_times, warm_up
from flowjax.data.rows import Row
from flowjax.extraction import Encoded, Extractor
from flowjax.models.loading import stored_shapes


def default_audits(bench: Bench) -> None:
    sizes = [(SHORT, 4), (SHORT, 128), (LONG_CONTEXTS, 24), (LONG_ANSWERS, 96), (SHARED, 36)]
    for workload, count in sizes:
        compare(bench, bench.detector, workload, bench.rows(workload, count))


def paper_audits(bench: Bench) -> None:
    detector = bench.untrained(PAPER)
    for workload, count in ((SHORT, 48), (LONG_ANSWERS, 24)):
        compare(bench, detector, workload, bench.rows(workload, count))


def compare(bench: Bench, detector: flowjax.Detector, workload: str, rows: list[Row]) -> None:
    extractor, peak = detector.extractor, bench.peak
    items = [extractor.encode(row) for row in rows]
    ids = [item.tokens.tolist() for item in items]
    # The probe is noisy, so its runner-up is timed in full too.
    sizes = fastest_batch_sizes(bench.peer, ids)[:2]
    rivals = {"audit": partial(detector.audit, rows)}
    compiling = warm_up(rivals["audit"])
    rivals |= {size: partial(bench.peer.forward, ids, size) for size in sizes}
    if extractor.settings.positionwise:
        rivals["own"] = partial(own_forward_pass, extractor, items)
        rivals["own"]()
    seconds = best_times(rivals, bench.rounds)
    size, ours = min(sizes, key=seconds.get), seconds["audit"]
    flops, padding = work_done(extractor, items)
    print(
        f"{workload}, {len(rows)} rows of {np.mean(list(map(len, ids))):.0f} tokens: "
        f"{len(rows) / ours:.2f} rows/s, {seconds[size] / ours:.2f}x the peer (batch {size}); "
        f"{flops / ours / peak:.0%} of peak; {padding:.0%} padding; compiled in {compiling:.0f} s"
        + (f"; {ours / seconds['own'] - 1:+.1%} over its own pass" if "own" in seconds else ""),
        flush=True,
    )


def fastest_batch_sizes(peer: Any, ids: list[list[int]]) -> list[int]:
    """Fastest first. Tried on neighbours in length, as the peer's batches will be."""
    probe = sorted(ids, key=len)[len(ids) // 4 :][: max(4, len(ids) // 4)]
    peer.forward(probe[:1], 1)
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if size <= len(probe)]
    tried = best_times({size: partial(peer.forward, probe, size) for size in sizes}, 1)
    return sorted(tried, key=tried.get)


def own_forward_pass(extractor: Extractor, items: Sequence[Encoded]) -> None:
    """Over tokenised rows, with the head on answer positions, and no other channel."""
    for _ in extractor.passes(items, ("confidence",)):
        pass


def work_done(extractor: Extractor, items: Sequence[Encoded]) -> tuple[float, float]:
    """The weights' FLOPs, counting a shared prefix once; and the share of slots that are empty."""
    arch, used, slots = extractor.model.arch, 0, 0
    for batch in extractor.batches(items):
        used += len({(lane, slot) for _, lane, own in batch.placements for slot in own.tolist()})
        slots += batch.ids.size
    shapes = [shape for shape in stored_shapes(arch).values() if shape[0] != arch.vocab]
    answers = sum(len(item.watched) for item in items)
    return 2 * (
        used * sum(map(math.prod, shapes)) + answers * arch.vocab * arch.dim
    ), 1 - used / slots
